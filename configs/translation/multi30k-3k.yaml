# Trains the student of translation/multi30k-cpu on only 3,000 pairs.
# Set data.root to a copy of Multi30k that has only its first 3,000 training pairs.
# group: results
base: translation/multi30k-cpu
output: runs/multi30k-3k
data:
  root: data/multi30k-3k
  holdout: 1000
cache:
  store: matrices
student:
  dropout: 0.25
train:
  epochs: 20
  batch_tokens: 1000
  lr: 3.0e-3
  warmup_steps: 200
  weight_decay: 0.05
  validate_every: 400
