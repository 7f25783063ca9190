# Follows the paper's settings on VQA v1, with its eleven languages and mixes.
# dkd generates the questions of those that are not in data/vqa1/LANGUAGE/.
# group: results
task: vqa
output: runs/vqa-paper
data:
  corpus: vqa1
  train: [OpenEnded_mscoco_train2014_questions.json, mscoco_train2014_annotations.json]
  test: [OpenEnded_mscoco_val2014_questions.json, mscoco_val2014_annotations.json]
  languages: [en, hi, bn, es, de, fr, en-hi, en-bn, en-es, en-de, en-fr]
  train_translations: "{language}/train.json"
  test_translations: "{language}/val.json"
  regions: [../coco-features/train2014_obj36.tsv, ../coco-features/val2014_obj36.tsv]
  answers: trainval_label2ans.json
  holdout: 0.05
  max_words: 20
translate:
  model: facebook/nllb-200-distilled-600M  # Its licence, CC BY-NC 4.0, allows only non-commercial use.
teacher:
  model: unc-nlp/lxmert-base-uncased
  # The paper does not say how it trained its teacher. This is LXMERT's own fine-tuning.
  train: {epochs: 4, batch_size: 32, lr: 5.0e-5, warmup_steps: 3000, schedule: linear, clip_norm: 5, betas: [0.9, 0.999]}
student:
  text_encoder: google-bert/bert-base-multilingual-cased
  text_layers_trained: 4
  object_layers_trained: 2
loss:
  cls: 1
  object: 1
  pred: 1
  nll: 1
  cls_layers: [1, 4]
  cls_heads: [1, 4, 5]
train:
  epochs: 16
  batch_size: 32  # The paper gives no batch size.
  lr: 1.0e-5
  betas: [0.9, 0.999]
  schedule: cosine
  clip_norm: 6
  checkpoint_every: 5000
  log_every: 100
