"""The frozen models of the VQA task, and the columns of the cache that they fill."""
