# Distils the model that lm/snips-teacher trained into SmolLM2-135M, through its replies to 4,300 SNIPS requests.
# The 700 labels that the teacher had are used too, and no others.
# group: results
task: lm
output: runs/snips
data:
  corpus: snips
  columns: {prompt: request, completion: call}
  test: [test]
  max_examples: 5000
  max_labels: 700
  max_tokens: 256
teacher:
  model: ./runs/snips-teacher/model
  precision: bf16
  batch_tokens: 16384
  replies:
    max_tokens: 128
    temperature: 0
    valid_json: true
student:
  model: HuggingFaceTB/SmolLM2-135M
  default_system: false  # SmolLM2's own system prompt is longer than a request.
score:
  metric: json_f1
  max_new_tokens: 128
  max_replies: all
  batch_size: 256
train:
  epochs: 1
  batch_tokens: 1024
  lr: 3.0e-4
  warmup_ratio: 0.05
  schedule: linear
  validate_every: 1000  # The run has fewer steps, and is validated at its end.
  validation_tokens: 16384
  keep_checkpoints: 1
  export_precision: bf16
  score_before: false  # With no prompt, an untrained student writes no JSON, and does not stop.
