"""Finds, loads and saves Hugging Face models and tokenizers.

- `hub` finds a model's folder, downloads it, and gives its digest. It imports no torch.
- `loading` loads a model, a configuration or a tokenizer.
- `saving` saves them.
- `exports` has what every exported student holds beside its weights.
"""
