# Trains the paper's Multi30k student with a batch that keeps 8 GPUs busy.
# Each GPU gets 8,192 tokens, in both directions, so an epoch is only about 9 steps.
# The batch size, learning rate and warm-up have not been tuned.
# group: variant
base: translation/multi30k-en-de
output: runs/multi30k-en-de-8-gpus
cache:
  store: matrices
train:
  epochs: 300
  validate_every: 100
  batch_tokens: 65536
  lr: 6.0e-4
  warmup_steps: 300
