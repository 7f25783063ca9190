# Distils Qwen3-32B into Qwen3-4B on your own chats, with eight 80 GB GPUs. It has not been run.
# group: start
task: lm
output: runs/chat
data:
  holdout: auto
  max_tokens: 4096
teacher:
  model: Qwen/Qwen3-32B
  precision: bf16
  batch_tokens: 8192
student:
  model: Qwen/Qwen3-4B
train:
  epochs: 2
  batch_tokens: 262144
  lr: 2.0e-5
  warmup_ratio: 0.03
  schedule: cosine
  zero_stage: 2  # The student fits, so its weights need not be gathered in each pass.
  activation_checkpointing: true
  validate_every: auto
  checkpoint_every: 200
  export_precision: bf16
