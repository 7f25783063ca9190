# Takes a few seconds, on the files that make_smoke.py writes.
task: tagger
output: runs/tagger-smoke
data:
  root: data/tagger-smoke
  test: [test]
teacher:
  model: ./data/tagger-smoke/teacher
student:
  width: 32
train:
  steps: 60
  batch_tokens: 200
  lr: 1e-2
  precision: fp32
  log_every: 1
  validate_every: 30
