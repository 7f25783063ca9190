import unicodedata
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer

from dkd.tasks.translation.models.vocabulary import UNK, align
from dkd.tasks.translation.teachers.encoders import load_encoder_tokenizer
from dkd.tasks.translation.teachers.pieces import PieceCounter
from tests.tasks.translation.teachers import tokenizer_of

KINDS = ["WordPiece", "uncased", "Unigram", "BPE"]
TEXT = [
    "Un garçon s'assoit dans l'herbe, n'est-ce pas ?",
    "Zwei Männer in der U-Bahn (Linie 3) lesen „Die Zeit“.",
    'Herbst- und Winterjacken - "neu" - kosten 3,50 € oder $4.10/kg...',
    "The dogs' ball: 50% red & blue; see a.b@c.de!",
    "一个男人在 NBA 打球，很好！",
]
UNSEEN = [
    "It’s “fine” – really…",
    "می\u200cخواهم ক্\u200dষ 👩\u200d🔬 （ＡＢＣ）？ ﬁn ½",
    "ภาษาไทยไม่เว้นวรรคระหว่างคำ" * 6,
    " two  spaces,\u00a0a\ttab and ▁ ￭ ",
    "a </s> <pad> <unk> [SEP] <2de> <0x41> b",
]


@cache
def teacher_of(kind):
    """Returns a teacher's tokenizer of this kind, trained on `TEXT`."""
    if kind != "uncased":
        return tokenizer_of(kind, TEXT * 9)
    teacher = Tokenizer.from_str(tokenizer_of("WordPiece", [line.lower() for line in TEXT * 9]).to_str())
    teacher.normalizer = normalizers.BertNormalizer(lowercase=True)
    return teacher


def vocabulary_from(teacher, lines):
    """Returns the student's vocabulary that the teacher's pieces for these lines give."""
    pieces = PieceCounter(teacher)
    pieces.count(lines)
    return pieces.vocabulary(["en", "de"])


@cache
def vocabulary_of(kind):
    return vocabulary_from(teacher_of(kind), TEXT)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("trained_on", [TEXT, TEXT + UNSEEN], ids=["unseen", "seen"])
def test_text_comes_back_as_it_was_and_never_as_a_special_token(kind, trained_on):
    vocabulary = vocabulary_from(teacher_of(kind), trained_on)
    sentences = vocabulary.encode(TEXT + UNSEEN)
    assert vocabulary.decode(sentences) == TEXT + UNSEEN
    assert min(token for ids in sentences for token in ids[1:-1]) > vocabulary.start_token_id("de") > UNK


@given(text=st.text() | st.text("<>/s0x4de ä\u0308 "), kind=st.sampled_from(KINDS))
def test_any_text_comes_back_in_nfc(text, kind):
    vocabulary = vocabulary_of(kind)
    (back,) = vocabulary.decode(vocabulary.encode([text]))
    assert unicodedata.normalize("NFC", back) == unicodedata.normalize("NFC", text)


def test_the_export_gives_back_text_that_training_never_saw(finished):
    tokenizer = AutoTokenizer.from_pretrained(finished.output / "model")
    assert tokenizer.batch_decode(tokenizer(UNSEEN).input_ids, skip_special_tokens=True) == UNSEEN


def test_words_are_cut_where_the_teacher_cuts_them_and_start_from_its_embedding():
    teacher, vocabulary = teacher_of("uncased"), vocabulary_of("uncased")
    encoding = vocabulary.tokenizer.encode("The dogs' ball!")
    assert encoding.tokens == ["<s>", " The", " dogs", "'", " ball", "!", "</s>"]
    assert vocabulary.teacher_ids[encoding.ids].tolist() == teacher.encode("The dogs' ball!").ids
    assert vocabulary.tokenizer.token_to_id(" jacaranda") is None is not teacher.token_to_id("jacaranda")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("line", TEXT + UNSEEN[:3])
def test_aligned_tokens_cover_the_same_place_in_the_text(kind, line):
    student, teacher = vocabulary_of(kind).tokenizer.encode(line), teacher_of(kind).encode(line)
    pairs = align(student, teacher)
    assert list(pairs.values()) == sorted(set(pairs.values()))
    assert (pairs.pop(0), pairs.pop(len(student) - 1)) == (0, len(teacher) - 1)
    assert pairs
    for ours, theirs in pairs.items():
        assert student.offsets[ours][0] <= teacher.offsets[theirs][1] <= student.offsets[ours][1]


def test_with_multilingual_berts_real_vocabulary(real_teacher):
    teacher = load_encoder_tokenizer(real_teacher)
    vocabulary = vocabulary_from(teacher, TEXT)
    assert len(vocabulary) < 600
    for line in TEXT:
        assert len(align(vocabulary.tokenizer.encode(line), teacher.encode(line))) == len(teacher.encode(line))
    assert vocabulary.decode(vocabulary.encode(TEXT + UNSEEN)) == TEXT + UNSEEN
