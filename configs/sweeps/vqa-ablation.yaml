# The VQA paper's ablation: the student without each of its four terms. On a CPU: recipe=vqa/xgqa-translated.
recipe: vqa/paper
output: runs/vqa-ablation
seeds: [1, 2, 3]
arms:
  without cls: {loss.cls: 0}
  without object: {loss.object: 0}
  without pred: {loss.pred: 0}
  without nll: {loss.nll: 0}
