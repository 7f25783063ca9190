# Distils the model that lm/snips-teacher trained into SmolLM2-135M, through its replies to SNIPS requests.
# The 700 labels that the teacher had are used too, and no others.
# group: results
base: lm/snips-no-teacher
output: runs/snips
data:
  max_examples: null
  max_labels: 700
teacher:
  model: ./runs/snips-teacher/model
  replies:
    max_tokens: 128
    temperature: 0
    valid_json: true
loss:
  kl: 1
train:
  epochs: 1
  batch_tokens: 1024
  validate_every: auto
