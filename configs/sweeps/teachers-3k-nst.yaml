# Each teacher's NST weight, a decade each side of the paper's.
recipe: translation/multi30k-3k
output: runs/teachers-3k-nst
train: {nst_decay: null}
space:
  loss.nst: [0.2, 2, 20]
arms:
  CLIP: {student.bidirectional: false}
  text teacher: {teacher.model: distilbert/distilbert-base-multilingual-cased}
