# Trains one VisualBERT for one language, as a baseline.
# Run it for each language, as with `data.languages=de output=runs/visualbert-de`.
# group: results
base: vqa/lxmert
output: runs/visualbert-en
student:
  architecture: visualbert
  text_encoder: google-bert/bert-base-uncased
  checkpoint: uclanlp/visualbert-vqa-coco-pre
