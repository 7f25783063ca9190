# A baseline: the student of vqa/xgqa-translated, trained on the gold answers alone.
base: vqa/xgqa-translated
output: runs/xgqa-no-teacher
student:
  start: base
  object_layers_trained: null
loss: {cls: 0, object: 0, pred: 0, nll: 1}
