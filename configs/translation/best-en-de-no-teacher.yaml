# Trains the baseline of translation/best-en-de.
# It has the same student and the same two rounds of steps, but learns from the 29,000 pairs alone.
# group: results
base: translation/best-en-de-baseline
output: runs/best-en-de-no-teacher
student:
  start: runs/best-en-de-baseline
  vocabulary_size: null
train:
  steps: 13500
  lr: 2.0e-3
