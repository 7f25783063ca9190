# Trains the four arms of the translation paper's table 1. Each teacher gets a cache.
# group: results
recipe: translation/multi30k-en-de
output: runs/translation-ablation
seeds: [1, 2, 3]
arms:
  text only: {student.bidirectional: false, loss.nst: 0}
  multilingual BERT: {student.bidirectional: false, teacher.model: google-bert/bert-base-multilingual-cased}
  M-CLIP: {student.bidirectional: false}
  M-CLIP both ways: {student.bidirectional: true}
