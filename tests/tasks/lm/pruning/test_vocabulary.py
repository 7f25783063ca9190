"""A trimmed tokenizer gives its data the same tokens, and still writes any text."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from dkd.api import TrimmedVocabulary, UserError
from tests.tasks.lm.llama_cpp.students import AWKWARD_TEXTS, TOKENIZERS

DATA = AWKWARD_TEXTS[:2]
WORDS = " ".join(AWKWARD_TEXTS).split()
TEXTS = st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=6).map(" ".join)


@cache
def trimmed(name):
    """Returns a tokenizer, its vocabulary trimmed to the `DATA`, and that as stock `transformers` loads it."""
    tokenizer = TOKENIZERS[name]()
    used_ids = {token_id for text in DATA for token_id in tokenizer.encode(text)}
    with TemporaryDirectory() as folder:
        vocabulary = TrimmedVocabulary.write(tokenizer, used_ids, Path(folder))
        return tokenizer, vocabulary, AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_data_and_the_special_tokens_keep_their_tokens(name):
    tokenizer, vocabulary, stock = trimmed(name)
    assert len(stock) == len(vocabulary.kept_ids) < len(tokenizer)
    for text in [*DATA, "".join(tokenizer.all_special_tokens) + "<think>"]:
        assert vocabulary.kept_ids[stock.encode(text)].tolist() == tokenizer.encode(text)
    assert (stock.eos_token, stock.chat_template) == (tokenizer.eos_token, tokenizer.chat_template)


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=40)
@given(text=TEXTS)
def test_any_text_comes_back_as_it_did_and_is_encoded_again_from_its_old_ids(name, text):
    tokenizer, vocabulary, stock = trimmed(name)
    options = {"add_special_tokens": False, "split_special_tokens": True}
    old_ids = tokenizer.encode(text, **options)
    new_ids = stock.encode(text, **options)
    assert stock.decode(new_ids) == tokenizer.decode(old_ids)
    assert stock.decode(vocabulary.encode_again(old_ids, tokenizer)) == tokenizer.decode(old_ids)
    if tokenizer.decode(old_ids) == text:
        assert vocabulary.encode_again(old_ids, tokenizer) == new_ids


def test_a_token_that_is_gone_maps_to_its_first_piece():
    tokenizer, vocabulary, stock = trimmed("smollm")
    for token, token_id in tokenizer.get_vocab().items():
        piece = stock.convert_ids_to_tokens(int(vocabulary.new_ids[token_id]))
        assert token.startswith(piece)
        assert (piece == token) == (token_id in vocabulary.kept_ids)


def test_another_kind_of_tokenizer_is_refused():
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordPiece({"[UNK]": 0})))
    with pytest.raises(UserError, match="BERT has another tokenizer"):
        TrimmedVocabulary.check(tokenizer, "BERT")
