# The two-core student for half an hour on one core, for comparing teachers.
base: translation/multi30k-cpu
output: runs/multi30k-arms
cache:
  store: matrices
train:
  epochs: 9
  weight_decay: 0.05
  validate_every: 100000
