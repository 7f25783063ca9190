# Follows the paper's Multi30k set-up, with its teacher and both directions.
# For the other arms of its table 1, add these overrides, and an `output` for each:
#   M-CLIP, one direction:  student.bidirectional=false
#   multilingual BERT:      student.bidirectional=false teacher.model=google-bert/bert-base-multilingual-cased
#   text only:              student.bidirectional=false loss.nst=0
# The paper does not give its heads, feed-forward size, dropout, batch size, warm-up or beam size.
# group: results
task: translation
output: runs/multi30k-en-de
data:
  corpus: multi30k
  test: [test_2016_flickr, test_2017_flickr]
teacher:
  model: M-CLIP/M-BERT-Base-ViT-B
student:
  width: 512
  layers: 6
  label_smoothing: 0.1
  bidirectional: true
loss:
  nst: 2.0
train:
  epochs: 100
  patience: 5
  batch_tokens: 2048
  lr: 1.0e-4
  warmup_steps: 500
