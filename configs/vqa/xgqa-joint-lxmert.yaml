# Trains one LXMERT on the gold answers in every language, as a baseline for vqa/xgqa-translated.
# It has the shape of that recipe's teacher.
# group: results
base: vqa/xgqa-no-teacher
output: runs/xgqa-joint-lxmert
cache:
  text_states: false
student:
  text_encoder: null
  text_layers_trained: null
  dropout: 0.2
train:
  validate_every: null
