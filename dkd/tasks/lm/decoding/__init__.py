"""Decodes the replies of a causal model. `generation.ReplyWriter` is the way in.

- `drafts` holds the requests and their unfinished replies, and `sampling` chooses each next token.
- `continuous` keeps a batch full as replies end. It runs the model through a `cached_decoder`, whose `attention` reads
  one copy of each of the `prefixes` that prompts share.
- `stock` serves the models that those cannot, with stock `generate`.

The continuous batching of `transformers` does not serve here: it returns no distributions, draws a whole batch's tokens
from one generator, and gathers a shared prefix's keys for every sequence. It also runs the model in a thread of its
own. CTranslate2 needs a converted copy of the weights, which a student in training does not have, and has one seed too.
"""
