# Trains one LXMERT for one language, as a baseline.
# Run it for each language, as with `data.languages=de output=runs/lxmert-de`.
# group: results
base: vqa/joint-lxmert
output: runs/lxmert-en
data:
  languages: [en]
