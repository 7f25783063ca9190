# Trains the student of lm/gsm8k-cpu as the table of results has it, with a validation at the last step alone.
# group: results
base: lm/gsm8k-cpu
output: runs/gsm8k-600
train:
  validate_every: 10000
