# Trains one LXMERT on the gold answers in every language, as a baseline with no teacher.
# group: results
base: vqa/paper
output: runs/joint-lxmert
student:
  start: base
  text_encoder: null
  text_layers_trained: null
  object_layers_trained: null
loss: {cls: 0, object: 0, pred: 0}
train: {epochs: 4, lr: 5.0e-5, warmup_steps: 3000, schedule: linear, clip_norm: 5}
