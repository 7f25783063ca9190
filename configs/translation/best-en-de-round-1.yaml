# Learns from two dkd students, which translate Multi30k's other captions in both directions.
# Those captions describe the training images. First run translation/best-en-de-baseline and
# translation/best-de-en-teacher.
# group: results
base: translation/best-en-de-baseline
output: runs/best-en-de-round-1
data:
  corpus: multi30k-descriptions
  monolingual:
    - descriptions/train.1
    - descriptions/train.2
    - descriptions/train.3
    - descriptions/train.4
    - descriptions/train.5
  back_translate:
    - descriptions/train.1
    - descriptions/train.2
    - descriptions/train.3
    - descriptions/train.4
    - descriptions/train.5
  exclude_duplicates: true
  real_weight: 3
teacher:
  translator: runs/best-en-de-baseline
  back_translator: runs/best-de-en-teacher
student:
  dropout: 0.1
train:
  real_only: 0.04
