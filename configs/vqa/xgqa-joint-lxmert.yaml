# A baseline for vqa/xgqa-translated: one LXMERT like its teacher, trained on the gold answers in every language.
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
