# Trains a baseline after PLUVR, in which each noun phrase retrieves image regions.
# It needs the files of translation/multi30k-sentence.
# group: results
base: translation/multi30k-sentence
output: runs/multi30k-phrase
student:
  retrieval: phrase
