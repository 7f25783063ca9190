# Trains the student of lm/snips on the 700 labelled requests alone, to measure what its teacher adds.
# group: results
base: lm/snips
output: runs/snips-no-teacher
data:
  max_examples: 700
teacher:
  model: HuggingFaceTB/SmolLM2-135M-Instruct  # The student takes only its chat template.
  replies: {max_tokens: 0, temperature: null, valid_json: false}
loss:
  kl: 0
train:
  epochs: 4
  batch_tokens: 512
