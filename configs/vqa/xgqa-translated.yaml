# Reproduces the paper's table at a small scale, on xGQA and two CPU cores.
# dkd translates all the questions into German and French, and makes three code-mixed sets.
# group: results
base: vqa/xgqa
output: runs/xgqa-translated
data:
  languages: [en, bn, de, fr, ru, zh, en-bn, en-de, en-fr]
  zero_shot: [pt]
  complete: [de]
translate:
  model: google-t5/t5-small
  beam: 1
student:
  dropout: 0.25
loss:
  cls: 0.3
  object: 0.03
  nll: 1
train:
  epochs: 8
  warmup_steps: 100
  # Only the last step is validated, because the held-out bn, ru and zh are too few to choose a checkpoint by.
  validate_every: 10000
