# Runs four tiny trials, with no network and no data.
# group: smoke
recipe: translation/smoke
output: runs/sweep-smoke
search: random
trials: 4
space:
  loss.nst: {low: 0.1, high: 100, log: true}
  loss.ce: {low: 0.5, high: 2}
asha: {after: 1}
