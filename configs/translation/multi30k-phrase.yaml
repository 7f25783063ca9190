# A baseline after PLUVR, with the files of translation/multi30k-sentence: each noun phrase retrieves regions.
base: translation/multi30k-sentence
output: runs/multi30k-phrase
student:
  retrieval: phrase
