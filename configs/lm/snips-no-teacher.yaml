# Trains the student of lm/snips on the 700 labelled requests alone, to measure what its teacher adds.
# group: results
base: lm/snips-teacher
output: runs/snips-no-teacher
teacher:
  model: HuggingFaceTB/SmolLM2-135M-Instruct  # The student takes only its chat template.
student:
  model: HuggingFaceTB/SmolLM2-135M
train:
  epochs: 5
  lr: 3.0e-4
