# Trains the paper's news student with a batch that keeps 8 GPUs busy.
# Each GPU gets 16,384 tokens, in both directions. The batch size, learning rate and warm-up have not been tuned.
# group: variant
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
