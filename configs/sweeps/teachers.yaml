# Measures what a teacher and a second direction each add, on all of Multi30k.
# Each teacher has the weight that did best on validation.
# group: results
recipe: translation/multi30k-cpu
output: runs/teachers
seeds: [1, 2]
data: {holdout: 1000}
cache: {store: matrices}
train: {nst_decay: null, warmup_steps: 300, validate_every: 2000}
arms:
  text only: {loss.nst: 0}
  text teacher: {teacher.model: distilbert/distilbert-base-multilingual-cased}
  CLIP: {student.bidirectional: false}
  both ways: {student.bidirectional: true, loss.nst: 0}
  CLIP both ways: {student.bidirectional: true}
  text teacher with decay: {teacher.model: distilbert/distilbert-base-multilingual-cased, train.nst_decay: 0.5}
  CLIP with decay: {train.nst_decay: 0.5}
