# Trains the student of translation/multi30k-long-en-de into French.
# It has fewer epochs and a small fixed NST weight. No other settings have been tried.
# group: results
base: translation/multi30k-long-en-de
output: runs/multi30k-long-en-fr
data:
  target: fr
loss:
  nst: 0.2
train:
  nst_decay: null
  epochs: 18
  weight_decay: 0.05
  validate_every: 500
