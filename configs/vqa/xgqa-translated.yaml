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
train:
  epochs: 3
