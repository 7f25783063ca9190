# The paper's news student, with a batch that keeps 8 GPUs busy: 16,384 tokens each, in both directions.
# The batch, rate and warm-up are untuned.
base: translation/wmt16-en-de
output: runs/wmt16-en-de-8-gpus
cache:
  store: matrices
train:
  epochs: 200
  validate_every: 100
  batch_tokens: 131072
  lr: 6.0e-4
  warmup_steps: 300
