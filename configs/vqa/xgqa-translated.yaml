# The paper's table in small: dkd translates all the questions into de and fr, and makes three mixes. For two CPU cores.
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
  validate_every: 10000  # So only the last step: the held-out bn, ru and zh are too few to choose a checkpoint by.
