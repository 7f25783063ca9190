# Trains a second round, after translation/best-en-de-round-1.
# The student of that round translates the captions again, and then trains on.
# group: results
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
