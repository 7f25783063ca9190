# Runs translation/multi30k-cpu for three epochs, as `make demo` does.
# group: smoke
base: translation/multi30k-cpu
output: runs/demo
train:
  epochs: 3
  batch_tokens: 1000
