# Distils SmolLM2-1.7B-Instruct with a long prompt into SmolLM2-135M with none, on 1,000 unlabelled SNIPS requests.
# group: results
base: lm/snips
output: runs/snips-prompted
data:
  max_examples: 1000
  max_labels: 0
  holdout: 100
  max_scored: 400
teacher:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  system_file: system.txt
  examples: examples.jsonl
score:
  batch_size: 100
train:
  epochs: 3
  batch_tokens: 512
