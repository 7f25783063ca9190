# Trains on the paper's second corpus, which is VQA v1 in English, Hindi and their mix.
# The corpus is by Gupta et al. (2020).
# group: results
base: vqa/paper
output: runs/mcvqa
translate:
  model: null  # dkd translates nothing, because the corpus is defined by its own questions.
data:
  languages: [en, hi, en-hi]
  train_translations: "mcvqa/{language}/train.json"
  test_translations: "mcvqa/{language}/val.json"
