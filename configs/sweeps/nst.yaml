# Searches for the best fixed NST weight on Multi30k, with Optuna and ASHA.
# The term is about a hundredth of the cross-entropy, so the range is wide around the weight 2.
# group: start
recipe: translation/multi30k-cpu
output: runs/sweep-nst
search: optuna
trials: 12
loss: {nst: 2}
train: {nst_decay: null}  # ASHA would judge a decaying weight before it has paid.
space:
  loss.nst: {low: 0.1, high: 1000, log: true}
asha: {after: 2}
