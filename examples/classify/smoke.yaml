# Takes a few seconds, on the files that make_smoke.py writes.
base: sentiment.yaml
output: runs/classify-smoke
data:
  root: data/classify-smoke
  exclude_overlap: false  # The generated texts are so short that the splits repeat each other.
teacher: {model: ./data/classify-smoke/teacher}
student: {model: ./data/classify-smoke/student}
cache: {shard_size: 100}
train: {steps: 40, lr: 1e-2, warmup_steps: 0, schedule: constant, precision: fp32, log_every: 1, validate_every: 20}
