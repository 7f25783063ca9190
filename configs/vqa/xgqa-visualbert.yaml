# Trains VisualBERT over DETR's objects, as a baseline for vqa/xgqa-blip.
# It has that recipe's teacher, questions and text encoder.
# group: results
base: vqa/xgqa-blip
output: runs/xgqa-visualbert
data:
  extractor: facebook/detr-resnet-50
student:
  architecture: visualbert
  text_layers_trained: 12
loss: {cls: 0, object: 0, pred: 1, nll: 1}
train:
  epochs: 2
  lr: 2.0e-4
