# Trains on Multi30k's 29,000 pairs with no teacher.
# The result is the baseline of translation/best-en-de-round-1, and also one of its teachers.
# group: results
task: translation
output: runs/best-en-de-baseline
data:
  corpus: multi30k
  test: [test_2016_flickr, test_2017_flickr]
  max_tokens: 80
teacher:
  model: null
student:
  width: 192
  layers: 4
  decoder_layers: 3
  heads: 4
  feed_forward: 512
  dropout: 0.3
  bidirectional: false
  vocabulary_size: 6000
loss:
  nst: 0
train:
  steps: 7500
  batch_tokens: 3000
  lr: 3.0e-3
  warmup_steps: 500
  schedule: linear
  weight_decay: 0.1
  validate_every: 1500
