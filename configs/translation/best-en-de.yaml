# A second round: the student of translation/best-en-de-round-1 translates the captions again, and trains on.
base: translation/best-en-de-round-1
output: runs/best-en-de
teacher:
  translator: runs/best-en-de-round-1
student:
  start: runs/best-en-de-round-1
  vocabulary_size: null
train:
  steps: 13500
  lr: 2.0e-3
