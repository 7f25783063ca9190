# The paper's Multi30k student, with a batch that keeps 8 GPUs busy: 8,192 tokens each, in both directions.
# The batch, rate and warm-up are untuned. An epoch is only about 9 steps.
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
