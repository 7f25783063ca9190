# A baseline for vqa/xgqa-blip, with its teacher, questions and text encoder: VisualBERT over DETR's objects.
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
