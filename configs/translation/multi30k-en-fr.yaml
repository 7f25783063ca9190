# Follows the paper's Multi30k set-up, from English into French.
# group: results
base: translation/multi30k-en-de
output: runs/multi30k-en-fr
data:
  target: fr
