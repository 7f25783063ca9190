"""The sections of the report that `dkd analyze` writes on a VQA student."""
