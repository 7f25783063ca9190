# A baseline after UVR-NMT: the paper's text-only student, with the Flickr30k photographs that topic words lead to.
# Put flickr30k-images/ and Multi30k's image_splits/ in data/multi30k, beside the text that dkd downloads.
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
