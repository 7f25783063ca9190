# The two-core student on little data. Set data.root to a copy of Multi30k with its first 3,000 training pairs.
base: translation/multi30k-cpu
output: runs/multi30k-3k
data:
  root: data/multi30k-3k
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
