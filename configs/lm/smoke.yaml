# Trains a tiny language model for a few seconds, with no network and no data.
# The chats are generated, and the student is two layers of a tiny random teacher.
# group: smoke
task: lm
output: runs/lm-smoke
data:
  corpus: sample
  root: data/sample/lm
  test: [test]
teacher:
  model: ./data/sample/lm/teacher
cache:
  shard_size: 32
student:
  layers: [0, 2]
loss:
  ce: 0.5
score:
  max_new_tokens: 12
  batch_size: 16
train:
  steps: 60
  batch_tokens: 768
  lr: 5.0e-3
  warmup_steps: 10
  precision: fp32
  validate_every: 30
  checkpoint_every: 20
  log_every: 1
