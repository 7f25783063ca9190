# Trains a teacher on xGQA's photographs, and distils it into six languages, on two CPU cores.
# group: start
task: vqa
output: runs/xgqa
data:
  corpus: xgqa
  train: [testdev_en_lxmert.json]
  test: [en/dev.json]
  test_name: dev
  languages: [en, bn, de, pt, ru, zh]
  train_translations: "{language}/train_48.json"
  test_translations: "{language}/dev.json"
  holdout: 0.1
  extractor: facebook/detr-resnet-50
teacher:
  model: seeded
  tokenizer: google-bert/bert-base-uncased
  answer_embedding: google-bert/bert-base-uncased
  dropout: 0.2
  seeded: {width: 128, heads: 8, feed_forward: 256, language_layers: 1, object_layers: 0, cross_layers: 1}
  train:
    epochs: 8
    batch_size: 64
    examples_per_image: 8
    lr: 1.0e-3
    weight_decay: 0.1
    warmup_steps: 100
    schedule: linear
cache:
  text_states: true
student:
  text_encoder: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  answer_embedding: google-bert/bert-base-uncased
  text_layers_trained: 0
  object_layers_trained: 0
  dropout: 0.15
loss:
  object: 0.1
  nll: 0.3
  cls_layers: []
  cls_heads: []
train:
  epochs: 7
  batch_size: 128
  examples_per_image: 8
  lr: 1.0e-3
  weight_decay: 0.1
  warmup_steps: auto
  schedule: linear
  validate_every: auto
