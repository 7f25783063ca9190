recipe: smoke.yaml
output: runs/classify-sweep
space:
  loss.hidden: [0, 1]
