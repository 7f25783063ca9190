import pytest
import torch

from dkd.sdk.generation.batches import generate_in_batches
from dkd.sdk.generation.budget import ValidationBatch
from dkd.sdk.generation.distinct import generate_once_per_text
from dkd.sdk.generation.outputs import Generation

STOP = 9
PROMPTS = [[1], [2, STOP, 2], [3, 3], [4, 4, 4, 4, 4, 4, 4], [5, STOP]]


def echo(prompts, **options):
    """Generates with a model that repeats its padded input. Returns the generations, and each batch's indices."""
    batches = []

    def generate_batch(input_ids, attention_mask, indices):
        assert input_ids[attention_mask.bool()].tolist() == [token for index in indices for token in prompts[index]]
        batches.append(indices)
        return input_ids

    generations = generate_in_batches(
        prompts, generate_batch, device=torch.device("cpu"), stop_token_ids=[STOP], **options
    )
    return generations, batches


def test_outputs_come_in_the_order_of_the_prompts_and_end_at_their_stop_token():
    generations, batches = echo(PROMPTS, batch_tokens=6)
    assert batches == [[3], [1, 2], [4, 0]]
    assert generations == [
        Generation([1, 0], is_cut=True),
        Generation([2, STOP], is_cut=False),
        Generation([3, 3, 0], is_cut=True),
        Generation(PROMPTS[3], is_cut=True),
        Generation([5, STOP], is_cut=False),
    ]


@pytest.mark.parametrize(("side", "expected"), [("left", [7, 7, 1]), ("right", [1, 7, 7])])
def test_a_short_prompt_is_padded_on_the_given_side(side, expected):
    generations, _ = echo(PROMPTS[:2], batch_tokens=6, pad_token_id=7, padding_side=side)
    assert generations[0].token_ids == expected


def test_groups_and_reserved_tokens_split_batches():
    assert echo(PROMPTS, batch_tokens=99, groups="ababa")[1] == [[2, 4, 0], [3, 1]]
    assert echo([[1]] * 4, batch_tokens=6, reserved_tokens=2)[1] == [[0, 1], [2, 3]]


def test_no_prompts_make_no_batch():
    assert echo([], batch_tokens=6) == ([], [])


def test_a_repeated_text_is_generated_for_once():
    chunks = []

    def shout(texts):
        chunks.append(texts)
        return [text.upper() for text in texts]

    assert generate_once_per_text(["ccc", "b", "a", "b"], shout, 2) == {"a": "A", "b": "B", "ccc": "CCC"}
    assert chunks == [["a", "b"], ["ccc"]]


def test_a_validation_takes_the_first_batch_and_the_last_one_last():
    def chosen(count):
        return {position for position in range(9) if ValidationBatch(position, 9, 1).is_among(count)}

    assert [len(chosen(count)) for count in range(1, 11)] == [1, 2, 3, 4, 5, 6, 7, 8, 9, 9]
    assert chosen(1) == {0} and chosen(3) < chosen(4) != {0, 1, 2, 3} and 8 not in chosen(8)
