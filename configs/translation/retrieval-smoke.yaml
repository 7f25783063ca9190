# Tries translation with retrieved images in under a minute, with no network and no data.
# Generated pictures tell how three words are translated.
# Try student.retrieval=given, =phrase, and =null for the text alone, each with an `output` of its own.
# group: smoke
base: translation/smoke
output: runs/retrieval-smoke
data:
  corpus: sample-pictures
  exclude_overlap: false  # No source is in two splits, but there are only 54 German sentences.
teacher:
  model: null
student:
  retrieval: sentence
  bidirectional: false
  vocabulary_size: 450
  dropout: 0.1
bank:
  captions: captions.csv
  extractor: seeded
  retrieved: 2
  phrase_encoder: null
  filter_steps: 100
loss:
  nst: 0
train:
  steps: 400
  batch_tokens: 1000
  lr: 1.0e-2
  schedule: linear
  validate_every: 400
  checkpoint_every: 400
  log_every: 20
