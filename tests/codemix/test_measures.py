import pytest

from dkd.codemix import measures


def tags(letters):
    """Turns a letter for each token into tags. A full stop stands for a token that has no language."""
    return [None if letter == "." else letter for letter in letters]


@pytest.mark.parametrize(
    ("letters", "cmi", "spf"),
    [
        ("dddd.", 0, 0),
        ("dede.", 50, 100),
        ("ddee", 50, 100 / 3),
        ("ddd.e.d", 20, 50),  # Five words, so four boundaries: the marks are passed over.
        ("eeed", 25, 100 / 3),
        ("d", 0, 0),
        ("..", 0, 0),
    ],
)
def test_cmi_and_spf_by_hand(letters, cmi, spf):
    assert measures.code_mixing_index(tags(letters)) == pytest.approx(cmi)
    assert measures.switch_point_fraction(tags(letters)) == pytest.approx(spf)


def test_a_text_has_the_means_of_its_lines_that_are_not_empty():
    found = measures.mixedness([tags(letters) for letters in ("dede.", "", "ddd.e.d", "eee", "dd")])
    assert found == pytest.approx({"mixed_percent": 50, "cmi": 70 / 4, "spf": 150 / 4})


def test_closeness_by_hand():
    outputs = ["unjudged", "यह car किस color की है।"]
    one_word_off, same = {1: "यह car किस color का है।"}, {1: outputs[1]}
    bleu = 100 * (6 / 7 * 4 / 6 * 2 / 5 * 1 / 4) ** 0.25
    by_hand = {"bleu": bleu, "rouge_l": 600 / 7, "ter": 100 / 7}
    assert measures.closeness(outputs, [one_word_off]) == pytest.approx(by_hand)
    assert measures.closeness(outputs, [one_word_off, same])["ter"] == pytest.approx(50 / 7)
