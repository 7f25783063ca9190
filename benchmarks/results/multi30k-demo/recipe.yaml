task: translation
output: runs/multi30k-demo
seed: 1
data:
  root: null
  corpus: multi30k
  source: en
  target: de
  train: train
  validation: val
  test:
  - test_2016_flickr
  - test_2017_flickr
  max_tokens: 80
cache:
  dir: null
  stage: null
  dtype: float16
  shard_size: 1000
  store: matrices
train:
  steps: null
  epochs: 3
  shuffle_shards: 64
  lr: 0.002
  warmup_steps: 300
  schedule: linear
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-08
  weight_decay: 0.0
  clip_norm: 1.0
  precision: auto
  zero_stage: 2
  offload_optimizer: false
  accumulation: 1
  workers: 0
  validate_every: null
  patience: null
  checkpoint_every: 1000
  keep_checkpoints: 3
  log_every: 10
  profile_steps: []
  batch_tokens: 1000
  nst_decay: 0.5
  compile: false
tracking:
  uri: sqlite:///mlflow.db
  experiment: dkd
  required: true
timeouts:
  silence: 120.0
  stall: 900.0
teacher:
  model: sentence-transformers/clip-ViT-B-32-multilingual-v1
  embedding: google-bert/bert-base-multilingual-cased
  precision: fp32
  batch_tokens: 2048
  seeded:
    width: 48
    layers: 2
    words: 60
student:
  width: 192
  layers: 3
  heads: 4
  feed_forward: 512
  dropout: 0.1
  label_smoothing: 0.1
  bidirectional: false
  pretrained_embedding: true
  freeze_embedding: false
  nst_head: false
loss:
  ce: 1.0
  nst: 20.0
decode:
  beam: 5
  validation_beam: 1
  length_penalty: 1.0
