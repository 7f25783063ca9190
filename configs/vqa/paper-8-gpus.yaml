# Trains the paper's VQA student and its teacher with batches that keep 8 GPUs busy.
# Each GPU gets 256 of the student's examples, or 128 of the teacher's.
# The batch sizes, learning rates and warm-ups have not been tuned.
# group: variant
base: vqa/paper
output: runs/vqa-paper-8-gpus
teacher:
  train: {epochs: 8, batch_size: 1024, lr: 2.0e-4, warmup_steps: 200}
train:
  batch_size: 2048
  lr: 8.0e-5
  warmup_steps: 500
  checkpoint_every: 1000
  log_every: 20
