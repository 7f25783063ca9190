from collections import Counter

import pytest
import spacy
import torch
from hypothesis import given
from hypothesis import strategies as st

from dkd.codemix import aligners, phrases, words
from dkd.codemix.links import Links
from dkd.codemix.switching import mix


@pytest.mark.parametrize(
    "tokens",
    ["क्या| यह| कुर्सी| है|।", "র‍্যাকেটটি| টি-শার্ট|?", "这个|bench|是|什么|颜色|的|？", "L'|homme| porte-t-il| 2,5| kg|?"],
)
def test_words_in_each_script(tokens):
    assert words.token_texts(tokens.replace("|", "")) == [token.strip() for token in tokens.split("|")]


@given(st.text(st.characters(exclude_categories=["Cs"])))
def test_tokens_hold_all_but_the_spaces_and_know_their_place(text):
    tokens = words.tokenize(text)
    assert "".join(token.text for token in tokens) == "".join(text.split())
    assert all(text[token.start : token.end] == token.text for token in tokens)


@pytest.fixture(scope="module")
def mixed(english_model):
    """Returns a function that mixes one pair by its Pharaoh links, and gives the mix and its counts."""
    pipeline = spacy.load(english_model)

    def mix_pair(english, translation, links):
        analysis = phrases.analyse(pipeline(english))
        counts = Counter()
        sentence = mix((english, translation), analysis, Links.parse(links), "xx", counts)
        return sentence, counts

    return mix_pair


@pytest.mark.parametrize(
    ("english", "other", "links", "wanted"),
    [
        ("Is the red car old?", "Ist das  rote Auto alt ?", "0-0 1-1 2-2 3-3 4-4", "Ist das  red car old ?"),
        ("Is the red car here?", "La voiture rouge est-elle là ?", "1-0 2-2 3-1", "La red car est-elle là ?"),
        ("Is Angela Merkel here?", "क्या एंजेला मर्केल यहाँ हैं?", "0-0 1-1 2-2 3-3", "क्या Angela Merkel यहाँ हैं?"),
        ("Is the fence white?", "栅栏是白色的吗？", "0-1 2-0 3-2", "fence是white的吗？"),
        ("Is the shirt white?", "衬衫白色吗？", "2-0 3-1", "shirt white吗？"),
        ("Where is the trash can?", "Wo ist der Mülleimer?", "3-3 4?3", "Wo ist der trash can?"),
        ("Where is the man's hat?", "Wo ist der Hut des Mannes?", "3-5 5-3", "Wo ist der hat des man?"),
        ("How many dogs are there?", "Wie viele Hunde gibt es?", "0-0 1-1 2-2", "Wie viele dogs gibt es?"),
        ("Who is in front of the door?", "Wer ist vor der Tür?", "2?2 3-2 5-3 6-4", "Wer ist vor der door?"),
    ],
)
def test_phrases_take_the_place_of_their_words(mixed, english, other, links, wanted):
    found, _ = mixed(english, other, links)
    assert found.text == wanted
    assert found.words == words.token_texts(wanted)
    assert [tag == "en" for tag in found.tags] == [word not in words.token_texts(other) for word in found.words]


@pytest.mark.parametrize(
    ("english", "other", "links", "wanted", "reason"),
    [
        ("Is the red car here?", "Ist das rote Auto hier?", "3-3", "Ist das rote car hier?", "not aligned"),
        ("Is it a red car?", "Ein Auto ist das, rotes?", "1-3 3-5 4-1", "Ein car ist das, red?", "scattered"),
        ("Is it a pet?", "क्या यह पालतू जानवर है?", "3-2 3?3", None, "scattered"),
        ("Who sits at the table?", "টেবিলে কে বসে?", "0-1 1-2 2?0 4-0", None, "sharing a word"),
        ("Is the dog running?", "Ist das Hundelaufen?", "2-2 3?2", None, "sharing a word"),
        ("Is it pizza?", "Ist es Pizza?", "0-0 1-1 2-2", None, "the same in both languages"),
        ("A dog?", "Hund?", "1-0", None, "the last words of the translation"),
    ],
)
def test_an_unsafe_phrase_is_left_alone_and_counted(mixed, english, other, links, wanted, reason):
    found, counts = mixed(english, other, links)
    assert found.text == (wanted or other)
    assert counts[f"phrases left alone, as {reason}"] >= 1


@given(st.sets(st.tuples(st.integers(0, 10), st.integers(0, 9), st.sampled_from("-?")), max_size=12))
def test_no_alignment_invents_doubles_or_reorders_a_word(mixed, links):
    english, other = "Does Peter's small red car stand behind tall trees?", "a bb ccc dddd, eeeeeeeeeeee ff gggg h?"
    found, _ = mixed(english, other, " ".join(f"{i}{kind}{j}" for i, j, kind in links))
    kept = [word for word in words.token_texts(found.text) if word in words.token_texts(other)]
    assert kept == [word for word in words.token_texts(other) if word in kept]
    assert {",", "?"} < set(kept)
    assert Counter(found.words) - Counter(kept) <= Counter(words.token_texts(english))


def test_only_words_that_are_clearly_each_others_nearest_are_sure():
    cosines = torch.tensor([[0.6, 0.2, 0, 0, 0], [0, 0, 0.5, 0.49, 0], [0, 0, 0, 0, 0.1]])
    assert aligners.link_nearest_words(cosines).to_pharaoh() == "0-0 0?1 1?2 1?3"
    assert aligners.link_nearest_words(torch.zeros(1, 1)).to_pharaoh() == ""
