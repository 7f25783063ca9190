# Fine-tunes SmolLM2-360M-Instruct on 700 labelled SNIPS requests, as the teacher of lm/snips.
# group: results
base: lm/snips-no-teacher
output: runs/snips-teacher
teacher:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
student:
  model: null
train:
  epochs: 3
  lr: 1.5e-4
