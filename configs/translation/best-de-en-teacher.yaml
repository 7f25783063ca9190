# Trains a German-to-English translator, which back-translates for translation/best-en-de.
# group: results
base: translation/best-en-de-baseline
output: runs/best-de-en-teacher
data:
  source: de
  target: en
  test: []
student:
  width: 192
  layers: 3
  feed_forward: 512
  dropout: 0.2
train:
  steps: 4500
  batch_tokens: 2000
