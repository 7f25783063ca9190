# Distils T5-small into a tiny English-to-German translator, as `make demo` does.
# The student has only 1,000 of Multi30k's pairs, and the teacher's translations of 16,000 English lines.
# group: smoke
base: translation/sequence-level
output: runs/demo
data:
  corpus: multi30k
  test: [test_2016_flickr]
  max_pairs: 1000
  monolingual: [train]
  max_monolingual: 16000
  real_weight: 2
teacher:
  translator: google-t5/t5-small
  beam: 1
student:
  width: 128
  decoder_layers: 1
  vocabulary_size: 3000
train:
  epochs: 8
  lr: 4.0e-3
  weight_decay: 0.05
decode:
  beam: 1
