# Trains the baseline vqa/xgqa-visualbert with VL-BERT in place of VisualBERT.
# group: results
base: vqa/xgqa-visualbert
output: runs/xgqa-vl-bert
student:
  architecture: vl-bert
