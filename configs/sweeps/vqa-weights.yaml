# Searches for the four VQA loss weights on xGQA. For the paper's set-up, add recipe=vqa/paper.
# group: variant
recipe: vqa/xgqa
output: runs/sweep-vqa-weights
search: optuna
trials: 24
space:
  loss.cls: {low: 0.01, high: 10, log: true}
  loss.object: {low: 0.01, high: 10, log: true}
  loss.pred: {low: 0.1, high: 10, log: true}
  loss.nll: {low: 0.01, high: 10, log: true}
asha: {after: 2}
