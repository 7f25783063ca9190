# Repeats the VQA paper's ablation, which leaves out each of the four loss terms in turn.
# On a CPU, add recipe=vqa/xgqa-translated.
# group: results
recipe: vqa/paper
output: runs/vqa-ablation
seeds: [1, 2, 3]
arms:
  without cls: {loss.cls: 0}
  without object: {loss.object: 0}
  without pred: {loss.pred: 0}
  without nll: {loss.nll: 0}
