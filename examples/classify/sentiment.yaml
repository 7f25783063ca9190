# Distils a public sentiment classifier of 67 million parameters into one of 23 million. Set data.root.
task: classify
output: runs/sentiment
data:
  labels: [negative, positive]
  test: [test]
teacher:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
student:
  model: sentence-transformers/all-MiniLM-L6-v2
train:
  epochs: 2
  schedule: linear
