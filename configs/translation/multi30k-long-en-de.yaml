# The two-core student, trained for longer and with more regularisation.
base: translation/multi30k-cpu
output: runs/multi30k-long-en-de
cache:
  store: matrices
student:
  dropout: 0.25
loss:
  nst: 0.2
train:
  nst_decay: null
  epochs: 18
  lr: 3.0e-3
  warmup_steps: 500
  weight_decay: 0.05
  validate_every: 500
