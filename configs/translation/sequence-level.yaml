# Distils a translation model into a small, fast translator, on your own sentence pairs.
# The student learns from the pairs, and from the teacher's translations of their sources.
# Set data.root, data.source, data.target and teacher.translator.
# group: start
task: translation
output: runs/sequence-level
data:
  corpus: sample
  holdout: auto
  max_tokens: 80
teacher:
  translator: google-t5/t5-base
  model: null
student:
  width: 192
  layers: 3
  decoder_layers: 2
  heads: 4
  feed_forward: 512
  dropout: 0.1
  bidirectional: false
  vocabulary_size: 5000
loss:
  nst: 0
train:
  epochs: 5
  batch_tokens: 1000
  lr: 2.0e-3
  warmup_steps: auto
  schedule: linear
  validate_every: auto
