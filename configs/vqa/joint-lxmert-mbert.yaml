# Trains the baseline vqa/joint-lxmert with multilingual BERT as its language encoder.
# group: results
base: vqa/joint-lxmert
output: runs/joint-lxmert-mbert
student:
  text_encoder: google-bert/bert-base-multilingual-cased
  text_layers_trained: 4
