# Distils BLIP into five languages of xGQA, on two CPU cores. Portuguese is scored zero-shot.
# group: results
base: vqa/photos
output: runs/xgqa-blip
data:
  root: null
  corpus: xgqa
  train: [testdev_en_lxmert.json]
  test: [en/dev.json]
  test_name: dev
  languages: [en, bn, de, ru, zh]
  zero_shot: [pt]
  train_translations: "{language}/train_48.json"
  test_translations: "{language}/dev.json"
  holdout_from: de/train_48.json
  holdout: 0.125
train:
  epochs: 1
  validate_every: null
  metric: null
