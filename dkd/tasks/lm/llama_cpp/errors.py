"""The error for a model that dkd cannot write as a GGUF file."""


class Unwritable(Exception):
    """Raised for a model that llama.cpp would not run as `transformers` does, if dkd wrote it.

    The message is a clause that gives the reason, such as "its activation is relu".
    """
