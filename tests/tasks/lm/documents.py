"""Makes plain text for tests, and small tokenizers of the kinds that real models have."""

import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

WORDS = "the a of rain river stone naïve café walks reads under over 12 345 你好 and then it was".split()  # noqa: SIM905


def prose(characters, seed=0):
    """Returns about this many characters of random sentences, in lines and paragraphs."""
    rng = random.Random(seed)
    pieces = []
    length = 0
    while length < characters:
        sentence = " ".join(rng.choices(WORDS, k=rng.randint(3, 12))) + "."
        pieces += [sentence, rng.choice([" ", " ", "\n", "\n\n"])]
        length += len(sentence) + 1
    return "".join(pieces).strip()


def trained_tokenizer(kind):
    """Returns a tokenizer like that of `gpt2`, of `llama3`, which adds a start token, or of `llama2`.

    The last one adds a start token too, and puts a space before every text.
    """
    backend = Tokenizer(models.BPE())
    if kind == "llama2":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = []
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()

    # Trained on single words, no token spans two of them, as in a real vocabulary.
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*WORDS, *(f" {word}" for word in WORDS), ".", "\n", "\n\n", "xxxx"], trainer)
    if kind != "gpt2":
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def labels_of(sequences):
    """Returns the predicted tokens of these sequences, end to end."""
    return [token for item in sequences for start, stop in item["spans"] for token in item["ids"][start:stop]]
