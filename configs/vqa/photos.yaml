# Distils BLIP into a multilingual student, on your own photographs and questions.
# The questions need no answers. The student inherits BLIP's layers.
# group: start
task: vqa
output: runs/photos
data:
  root: .
  train: [questions.csv]
  test: []
  train_translations: questions.{language}.csv
  holdout: auto
teacher:
  model: Salesforce/blip-vqa-base
  fine_tune: false
cache:
  shard_size: 32
student:
  architecture: blip
  text_encoder: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  text_layers_trained: 0
loss:
  cls: 0.07  # This term and the next are sums over 12 layers and 12 heads.
  object: 0.007
  cls_layers: []
  cls_heads: []
train:
  epochs: 4
  batch_size: 32
  examples_per_image: 12
  lr: 4.0e-4
  warmup_ratio: 0.05
  schedule: linear
  validate_every: auto
  metric: accuracy_with_pseudo_labels
  keep_checkpoints: 1
