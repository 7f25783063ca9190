# Trains the student of translation/multi30k-cpu for longer, and with more regularisation.
# group: results
base: translation/multi30k-cpu
output: runs/multi30k-long-en-de
data:
  holdout: 1000
cache:
  store: matrices
student:
  dropout: 0.25
train:
  nst_decay: 0.3
  epochs: 26
  lr: 3.0e-3
  warmup_steps: 500
  weight_decay: 0.1
  validate_every: 2000
