# The same baseline as vqa/xgqa-visualbert, with VL-BERT.
base: vqa/xgqa-visualbert
output: runs/xgqa-vl-bert
student:
  architecture: vl-bert
