# The paper's VQA student and its teacher, with batches that keep 8 GPUs busy: 256 and 128 examples each.
# The batches, rates and warm-ups are untuned.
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
