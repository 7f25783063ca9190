# Trains one VL-BERT for one language, as a baseline.
# Run it for each language, as with `data.languages=de output=runs/vl-bert-de`.
# It starts from BERT. For its authors' pretrained weights, add student.checkpoint=vl-bert-base-prec.model.
# group: results
base: vqa/lxmert
output: runs/vl-bert-en
student:
  architecture: vl-bert
  text_encoder: google-bert/bert-base-uncased
