# Follows the paper's news set-up, with 100,000 pairs sampled from WMT'16.
# group: results
base: translation/multi30k-en-de
output: runs/wmt16-en-de
data:
  corpus: wmt16
  validation: newstest2014
  test: [newstest2016]
  max_tokens: 192
student:
  layers: 3
loss:
  nst: 1.25
train:
  batch_tokens: 4096
