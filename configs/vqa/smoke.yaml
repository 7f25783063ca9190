# Trains a tiny VQA student for a few seconds, with no network and no data.
# The models are tiny and random, and the corpus is the generated sample.
# group: smoke
task: vqa
output: runs/vqa-smoke
data:
  corpus: sample
  languages: [en, de]
  zero_shot: [en-de]
  holdout: 0.2
  extractor: seeded
translate:
  model: null
teacher:
  model: seeded
  fine_tune: false
  seeded: {width: 32, heads: 2, feed_forward: 64, language_layers: 1, object_layers: 2, cross_layers: 2}
  dropout: 0
  train: {steps: 60, batch_size: 16, lr: 3.0e-3, warmup_steps: 10, precision: fp32, validate_every: 30}
cache:
  shard_size: 8
student:
  text_encoder: seeded
  text_layers_trained: 1
  object_layers_trained: 1
  dropout: 0
loss:
  pred: 0.25
  cls_layers: [1, 2]
  cls_heads: [2]
train:
  steps: 60
  batch_size: 12
  lr: 2.0e-3
  warmup_steps: 10
  precision: fp32
  validate_every: 30
  checkpoint_every: 20
  log_every: 1
