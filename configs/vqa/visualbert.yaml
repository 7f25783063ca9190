# A baseline: one VisualBERT for one language. Run it for each, as `data.languages=de output=runs/visualbert-de`.
base: vqa/lxmert
output: runs/visualbert-en
student:
  architecture: visualbert
  text_encoder: google-bert/bert-base-uncased
  checkpoint: uclanlp/visualbert-vqa-coco-pre
