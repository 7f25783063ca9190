# Distils T5-base into a small student that has only 3,000 of Multi30k's pairs.
# The teacher translates the other English lines.
# group: results
base: translation/sequence-level
output: runs/t5-3k
data:
  corpus: multi30k
  test: [test_2016_flickr, test_2017_flickr]
  holdout: 1000
  max_pairs: 3000
  monolingual: [train]
  real_weight: 2
teacher:
  beam: 1
student:
  dropout: 0.15
train:
  epochs: 12
  batch_tokens: 2000
  lr: 3.0e-3
  warmup_steps: 300
  weight_decay: 0.1
  validate_every: 1000
  real_only: 0.03
