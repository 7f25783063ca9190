# A baseline after IR-NMT, with the files of translation/multi30k-sentence and the results of your own search.
# data/multi30k/SPLIT.given names each sentence's photographs.
base: translation/multi30k-sentence
output: runs/multi30k-given
student:
  retrieval: given
