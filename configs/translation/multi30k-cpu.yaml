# Distils a text encoder into a small English-to-German translator, on two CPU cores.
# It uses Multi30k and the default teacher. One direction and a decaying NST weight did best on validation.
# group: start
task: translation
output: runs/multi30k-cpu
data:
  corpus: multi30k
  test: [test_2016_flickr, test_2017_flickr]
  holdout: auto
  max_tokens: 80
student:
  width: 192
  layers: 3
  heads: 4
  feed_forward: 512
  dropout: 0.1
  bidirectional: false
loss:
  nst: 20
train:
  nst_decay: 0.5
  epochs: 6
  batch_tokens: 2000
  lr: 2.0e-3
  warmup_steps: auto
  schedule: linear
  validate_every: auto
