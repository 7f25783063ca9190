# Takes a few seconds, on the files that make_smoke.py writes.
base: multilingual.yaml
output: runs/embed-smoke
data: {root: data/embed-smoke}
teacher: {model: ./data/embed-smoke/teacher}
student: {model: ./data/embed-smoke/student}
train: {steps: 100, lr: 1e-2, warmup_steps: 0, precision: fp32, validate_every: 50}
