# The baseline of translation/best-en-de: the same student and the same two rounds of steps, on the 29,000 pairs alone.
base: translation/best-en-de-baseline
output: runs/best-en-de-no-teacher
student:
  start: runs/best-en-de-baseline
  vocabulary_size: null
train:
  steps: 13500
  lr: 2.0e-3
