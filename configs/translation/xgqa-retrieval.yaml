# Runs a small trial of retrieval on real photographs.
# `python benchmarks/retrieval.py xgqa XGQA DIR` writes its corpus.
# group: results
base: translation/multi30k-3k
output: runs/xgqa-sentence
data:
  root: data/xgqa-pairs
  test: [test]
teacher:
  model: null
student:
  retrieval: sentence
  vocabulary_size: 1500
bank:
  captions: captions.json
loss:
  nst: 0
train:
  epochs: 60
  validate_every: 200
