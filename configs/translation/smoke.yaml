# Trains a tiny translator for a few seconds, with no network and no data.
# The teacher is tiny and random, and the corpus is the generated sample.
# group: smoke
task: translation
output: runs/smoke
data:
  corpus: sample
  max_tokens: 48
teacher:
  model: seeded
  embedding: null
cache:
  shard_size: 128
student:
  width: 32
  layers: 1
  heads: 2
  feed_forward: 64
  dropout: 0
train:
  steps: 60
  batch_tokens: 384
  lr: 5.0e-3
  warmup_steps: 10
  precision: fp32
  validate_every: 30
  checkpoint_every: 20
  log_every: 1
decode:
  beam: 2
