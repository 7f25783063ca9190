"""Runs translation models, under `transformers` or CTranslate2. It is a library that tasks may use."""
