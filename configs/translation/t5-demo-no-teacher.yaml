# Trains the student of translation/t5-demo on its 1,000 pairs alone.
# It has more dropout, since it repeats those pairs far more often.
# group: results
base: translation/t5-demo
output: runs/demo-no-teacher
data:
  real_weight: 1
  generated_weight: 0
student:
  dropout: 0.3
train:
  epochs: 140
