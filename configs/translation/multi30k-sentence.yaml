# Trains a baseline after UVR-NMT, in which a sentence's topic words retrieve photographs.
# The student is the paper's text-only one, and the photographs are Flickr30k's.
# Put flickr30k-images/ and Multi30k's image_splits/ in data/multi30k, beside the text that dkd downloads.
# group: results
base: translation/multi30k-en-de
output: runs/multi30k-sentence
student:
  retrieval: sentence
  bidirectional: false
bank:
  images: flickr30k-images
  own_images: image_splits/{split}.txt
loss:
  nst: 0
