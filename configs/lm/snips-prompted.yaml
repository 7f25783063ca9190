# Distils SmolLM2-1.7B-Instruct with a long prompt into SmolLM2-135M with none, on 1,000 unlabelled SNIPS requests.
# group: results
base: lm/snips-no-teacher
output: runs/snips-prompted
data:
  max_examples: 1000
  max_labels: 0
teacher:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  system_file: system.txt
  examples: examples.jsonl
  replies:
    max_tokens: 128
    temperature: 0
    valid_json: true
loss:
  kl: 1
train:
  epochs: 3
