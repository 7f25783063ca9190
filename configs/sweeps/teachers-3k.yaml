# Measures what a teacher and a second direction each add, on 3,000 pairs.
# Each teacher has the weight that did best on validation.
# group: results
recipe: translation/multi30k-3k
output: runs/teachers-3k
seeds: [1, 2, 3]
loss: {nst: 0.2}
train: {nst_decay: null}
arms:
  text only: {loss.nst: 0}
  text teacher: {teacher.model: distilbert/distilbert-base-multilingual-cased, loss.nst: 20}
  CLIP: {student.bidirectional: false}
  both ways: {student.bidirectional: true, loss.nst: 0}
  CLIP both ways: {student.bidirectional: true}
  CLIP with decay: {loss.nst: 20, train.nst_decay: 0.5, train.validate_every: 1200}
