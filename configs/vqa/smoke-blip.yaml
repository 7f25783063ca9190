# Runs vqa/smoke with a tiny random BLIP as the teacher, whose layers the student inherits.
# group: smoke
task: vqa
output: runs/vqa-smoke-blip
data:
  corpus: sample
  languages: [en, de]
  zero_shot: [en-de]
  holdout: 0.2
translate:
  model: null
teacher:
  model: seeded-blip
  fine_tune: false
cache:
  shard_size: 8
student:
  architecture: blip
  text_encoder: seeded
  text_layers_trained: 0
  dropout: 0
  blip: {bridge_width: 32, bridge_steps: 20, layers_trained: 1}
loss:
  cls: 0.1
  object: 0.1
  pred: 0.25
  cls_layers: []
  cls_heads: []
train:
  steps: 60
  batch_size: 12
  lr: 1.0e-3
  warmup_steps: 10
  precision: fp32
  validate_every: 30
  checkpoint_every: 20
  log_every: 1
