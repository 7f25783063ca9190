"""Decodes the replies of a causal model. `generation.ReplyWriter` is the way in."""
