# Fine-tunes SmolLM2-360M-Instruct on 700 labelled SNIPS requests, as the teacher of lm/snips.
# group: results
task: lm
output: runs/snips-teacher
data:
  corpus: snips
  columns: {prompt: request, completion: call}
  test: [test]
  max_examples: 700
  max_tokens: 256
teacher:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
student:
  default_system: false  # SmolLM2's own system prompt is longer than a request.
loss:
  kl: 0
score:
  metric: json_f1
  max_new_tokens: 128
  max_replies: all
train:
  epochs: 3
  batch_tokens: 512
  lr: 1.5e-4
  warmup_ratio: 0.05
  schedule: linear
  keep_checkpoints: 1
