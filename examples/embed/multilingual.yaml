# Distils an English sentence encoder into a multilingual one of the same width. Set data.root.
# train.csv has the columns english and other, which translate each other. val.csv and test.csv add score: how alike they are.
task: embed
output: runs/multilingual
data:
  test: [test]
teacher:
  model: sentence-transformers/all-MiniLM-L6-v2
student:
  model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
train:
  epochs: 1
  lr: 2e-5
  schedule: linear
