# Trains a baseline after IR-NMT, with photographs from a search of your own.
# It needs the files of translation/multi30k-sentence, and data/multi30k/SPLIT.given names each sentence's photographs.
# group: results
base: translation/multi30k-sentence
output: runs/multi30k-given
student:
  retrieval: given
