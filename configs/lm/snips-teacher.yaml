# Fine-tunes SmolLM2-360M-Instruct on 700 labelled SNIPS requests, as the teacher of lm/snips.
# group: results
base: lm/snips-no-teacher
output: runs/snips-teacher
data:
  # lm/snips scores its teacher on the whole of both splits, so a short check is enough here.
  test: []
  max_scored: 128
teacher:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
student:
  model: null
train:
  epochs: 3
  lr: 1.5e-4
