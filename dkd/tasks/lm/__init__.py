"""Distils a causal language model. It is written against `dkd.api` alone, as a task of your own would be."""
