# Shows the paper's method in half an hour: it runs translation/multi30k-cpu for three epochs.
# group: smoke
base: translation/multi30k-cpu
output: runs/demo
data:
  holdout: 1000
train:
  epochs: 3
  batch_tokens: 1000
  warmup_steps: 300
  validate_every: null
