task: vqa
output: runs/lxmert-en-bn
seed: 1
data:
  root: null
  corpus: xgqa
  train:
  - testdev_en_lxmert.json
  test:
  - en/dev.json
  test_name: dev
  languages:
  - en-bn
  zero_shot: []
  train_translations: '{language}/train_48.json'
  test_translations: '{language}/dev.json'
  complete:
  - de
  made: null
  holdout: 0.1
  holdout_from: null
  regions: []
  regions_kind: bottom-up
  images: images
  extractor: facebook/detr-resnet-50
  answers: null
  answer_count: 1
  max_words: 20
cache:
  dir: null
  stage: null
  dtype: float16
  shard_size: 128
  text_states: false
train:
  steps: 400
  epochs: null
  shuffle_shards: 64
  lr: 0.001
  warmup_steps: 100
  schedule: linear
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-08
  weight_decay: 0.1
  clip_norm: 1.0
  precision: auto
  zero_stage: 0
  offload_optimizer: false
  accumulation: 1
  workers: 0
  validate_every: 100
  patience: null
  checkpoint_every: 1000
  keep_checkpoints: 3
  log_every: 10
  profile_steps: []
  batch_size: 64
  examples_per_image: 8
tracking:
  uri: sqlite:///mlflow.db
  experiment: dkd
  required: true
timeouts:
  silence: 120.0
  stall: 900.0
translate:
  model: google-t5/t5-small
  beam: 1
codemix:
  aligner: auto
  encoder: google-bert/bert-base-multilingual-cased
  tagger: en_core_web_sm
teacher:
  model: seeded
  tokenizer: google-bert/bert-base-uncased
  fine_tune: true
  output: null
  seed: 1
  dropout: 0.2
  answer_embedding: google-bert/bert-base-uncased
  precision: fp32
  batch_size: 256
  seeded:
    width: 128
    heads: 8
    feed_forward: 256
    language_layers: 1
    object_layers: 0
    cross_layers: 1
    pretrained_embedding: true
  train:
    steps: null
    epochs: 8
    shuffle_shards: 64
    lr: 0.001
    warmup_steps: 100
    schedule: linear
    betas:
    - 0.9
    - 0.98
    eps: 1.0e-08
    weight_decay: 0.1
    clip_norm: 1.0
    precision: auto
    zero_stage: 0
    offload_optimizer: false
    accumulation: 1
    workers: 0
    validate_every: null
    patience: null
    checkpoint_every: 1000
    keep_checkpoints: 3
    log_every: 10
    profile_steps: []
    batch_size: 64
    examples_per_image: 8
student:
  architecture: lxmert
  checkpoint: null
  start: base
  text_encoder: null
  text_layers: null
  text_layers_trained: null
  object_layers_trained: null
  dropout: 0.2
  answer_embedding: google-bert/bert-base-uncased
loss:
  cls: 0.0
  object: 0.0
  pred: 0.0
  nll: 1.0
  cls_layers: []
  cls_heads: []
  object_layers: []
  object_heads: []
  languages: {}
