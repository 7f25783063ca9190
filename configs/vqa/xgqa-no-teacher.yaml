# Trains the student of vqa/xgqa-translated on the gold answers alone, as a baseline.
# group: results
base: vqa/xgqa-translated
output: runs/xgqa-no-teacher
student:
  start: base
  object_layers_trained: null
loss: {cls: 0, object: 0, pred: 0, nll: 1}
