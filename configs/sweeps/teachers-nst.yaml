# Each teacher's NST weight on all of Multi30k, in decades around the paper's 2.
recipe: translation/multi30k-cpu
output: runs/teachers-nst
cache: {store: matrices}
teacher: {precision: bf16}
train: {nst_decay: null, validate_every: 2000}
space:
  loss.nst: [0.2, 2, 20, 200]
arms:
  CLIP: {student.bidirectional: false}
  text teacher: {teacher.model: distilbert/distilbert-base-multilingual-cased}
