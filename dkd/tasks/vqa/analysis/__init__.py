"""What `dkd analyze` shows of a VQA student."""
