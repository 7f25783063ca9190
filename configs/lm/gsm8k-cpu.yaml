# Distils SmolLM2-135M into six of its thirty layers on part of GSM8K, on two CPU cores.
# The student learns from the whole model's next-token distributions alone.
# group: start
task: lm
output: runs/gsm8k
data:
  columns: {prompt: question, completion: answer}
  test: [test]
  holdout: 48
  holdout_by: first  # The published results were measured with these rows.
  max_examples: 600
  max_scored: 160
  max_tokens: 512
teacher:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
cache:
  shard_size: 32
student:
  layers: [0, 1, 2, 3, 28, 29]
loss:
  ce: 0
train:
  epochs: 2
  batch_tokens: 1024
  lr: 5.0e-4
  warmup_ratio: 0.05
  schedule: linear
  validate_every: auto
  keep_checkpoints: 1
