"""Holds the replies of `ReplyWriter` and the logits after a shared prefix against stock `transformers`."""

import random
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from transformers import GenerationConfig, MambaConfig, MambaForCausalLM

from dkd.errors import UserError
from dkd.tasks.lm.decoding import cached_decoder, continuous
from dkd.tasks.lm.decoding.drafts import Request
from dkd.tasks.lm.decoding.prefixes import group_by_prefix
from dkd.tasks.lm.decoding.sampling import GREEDY, Sampling
from dkd.tasks.lm.generation import ReplyWriter
from dkd.tasks.lm.network import CausalModel, decoder_of
from tests.tasks.lm.families import SETTINGS, tiny_model

CPU = torch.device("cpu")
VOCAB_SIZE = 260
"""The tiny models have four more rows in their output layers."""
STOP_TOKEN_IDS = list(range(1, 30))
"""With so many, the replies of a random model end at many different steps."""
STOCK_FAMILIES = {"gemma2", "gpt_oss", "llama4_text", "phi3-longrope"}
"""These cap their scores, have attention sinks, attend in chunks, and have prompts beyond LongRoPE's threshold."""
SHARING_LAYER_TYPES = ["sliding_attention", "full_attention"] * 2
SAMPLING = Sampling(temperature=1.3, top_p=0.9, top_k=40, min_p=0.01, repetition_penalty=1.2)


def random_ids(rng, length):
    return [rng.randrange(30, VOCAB_SIZE) for _ in range(length)]


def make_requests(count, prefix_length=20, limit=9):
    rng = random.Random(0)
    prefix_ids = random_ids(rng, prefix_length)
    return [Request(prefix_ids + random_ids(rng, rng.randint(1, 14)), limit, seed) for seed in range(count)]


def make_writer(model, batch_tokens, stop_token_ids=STOP_TOKEN_IDS):
    return ReplyWriter(model, "the model", stop_token_ids, VOCAB_SIZE, batch_tokens, CPU)


def packed_model(family="llama", **settings):
    return CausalModel(tiny_model(family, **settings), family, CPU).model


def stock_reply(model, request, stop_token_ids=STOP_TOKEN_IDS, **options):
    """Returns the reply that stock `generate` writes to a request alone, and its logits."""
    input_ids = torch.tensor([request.prompt_ids])
    output = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=request.limit,
        eos_token_id=stop_token_ids or None,
        suppress_tokens=list(range(VOCAB_SIZE, 264)),
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return output.sequences[0, input_ids.shape[1] :].tolist(), torch.cat(output.logits)


@contextmanager
def watching_passes(model):
    """Yields a list that gets the shape of the decoder's input in each of its passes."""
    shapes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
        yield shapes


@pytest.mark.parametrize("family", SETTINGS)
def test_greedy_replies_and_their_logits_are_those_of_stock_generate_on_each_prompt_alone(family):
    requests = make_requests(5, limit=6)
    model = tiny_model(family)
    expected = [stock_reply(model, request) for request in requests]

    network = CausalModel(model, family, CPU)
    with watching_passes(model) as shapes:
        replies = list(make_writer(model, batch_tokens=90).stream(requests, keeps_states=True))

    assert sorted(reply.request_index for reply in replies) == list(range(5))
    for index, generation, hidden_states in replies:
        reply_ids, logits = expected[index]
        assert generation == (reply_ids, reply_ids[-1] not in STOP_TOKEN_IDS)
        with torch.inference_mode():
            (found,) = network.output.logits(hidden_states, model.get_output_embeddings())
        torch.testing.assert_close(found, logits, atol=2e-4, rtol=1e-4)
    has_padded_rows = any(rows > 1 for rows, _ in shapes)
    assert has_padded_rows == (family in STOCK_FAMILIES)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma2", "phi3-longrope", "qwen2_5_vl"])
@torch.no_grad()
def test_the_logits_of_given_replies_after_a_long_prefix_are_the_stock_ones(family):
    sequences = [[*request.prompt_ids, 40, 41, 42] for request in make_requests(5, prefix_length=70)]
    records = [{"ids": ids, "spans": [[len(ids) - 3, len(ids) - 2], [len(ids) - 1, len(ids)]]} for ids in sequences]
    model = tiny_model(family)
    expected = [model(torch.tensor([ids])).logits[0, [-4, -2]] for ids in sequences]

    network = CausalModel(model, family, CPU)
    with watching_passes(model) as shapes:
        logits = dict(network.logits(records, CPU, batch_tokens=30))
    torch.testing.assert_close([logits[index] for index in range(5)], expected, atol=2e-4, rtol=1e-4)
    tokens_read = sum(shape.numel() for shape in shapes)
    assert (tokens_read < 5 * 70) == (family not in STOCK_FAMILIES)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"num_key_value_heads": 2}),
        ("mistral", {"sliding_window": 25}),
        ("gemma4_text", {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": SHARING_LAYER_TYPES}),
    ],
)
def test_ungrouped_heads_a_window_into_the_prefix_and_shared_keys_give_the_stock_replies(family, settings):
    requests = make_requests(4)
    model = tiny_model(family, **settings)
    expected = [stock_reply(model, request, [])[0] for request in requests]
    writer = make_writer(CausalModel(model, family, CPU).model, batch_tokens=200, stop_token_ids=[])
    assert [reply.token_ids for reply in writer.generate(requests)] == expected
    assert writer.decoders.max_length


def test_a_state_space_model_writes_its_stock_replies_and_reports_their_states():
    torch.manual_seed(0)
    model = MambaForCausalLM(MambaConfig(vocab_size=264, hidden_size=16, num_hidden_layers=2, state_size=4)).eval()
    requests = make_requests(3, prefix_length=2, limit=4)
    expected = [stock_reply(model, request) for request in requests]
    writer = make_writer(CausalModel(model, "mamba", CPU).model, batch_tokens=200)
    for index, generation, hidden_states in writer.stream(requests, keeps_states=True):
        assert generation.token_ids == expected[index][0]
        with torch.inference_mode():
            torch.testing.assert_close(model.lm_head(hidden_states), expected[index][1], atol=2e-4, rtol=1e-4)


def test_a_prefix_is_read_once_for_all_requests_and_calls_and_no_other_token_twice():
    model = packed_model()
    writer = make_writer(model, batch_tokens=1000)
    requests = make_requests(8, prefix_length=100)
    with watching_passes(model) as shapes:
        replies = writer.generate(requests[:4]) + writer.generate(requests[4:])

    own_tokens = sum(len(request.prompt_ids) - 100 for request in requests)
    own_tokens += sum(len(reply.token_ids) - 1 for reply in replies)
    assert sum(shape.numel() for shape in shapes) == 1 + 100 + own_tokens  # One token tries the model out.


@torch.no_grad()
def test_the_logits_of_given_replies_take_the_prefix_that_the_writer_has_read():
    network = CausalModel(tiny_model("llama"), "llama", CPU)
    writer = make_writer(network.model, batch_tokens=1000)
    requests = make_requests(4, prefix_length=100)
    writer.generate(requests)

    records = [{"ids": [*ids, 40], "spans": [[len(ids), len(ids) + 1]]} for ids, _, _ in requests]
    with watching_passes(network.model) as shapes:
        logits = dict(network.logits(records, CPU, 1000, writer.decoders))
    assert sum(shape.numel() for shape in shapes) == sum(len(ids) - 100 for ids, _, _ in requests)
    torch.testing.assert_close(logits, dict(network.logits(records, CPU, 1000)))


def test_the_batch_stays_full_and_each_reply_is_reported_when_it_ends():
    model = packed_model()
    # Each of the short replies takes the place of the one before it, beside the long one.
    requests = [Request([50, 51], limit=20), *(Request([60 + index], limit=4) for index in range(5))]
    writer = make_writer(model, batch_tokens=27, stop_token_ids=[])
    writer.write([[50]], [1])
    with watching_passes(model) as shapes:
        passes = {reply.request_index: len(shapes) for reply in writer.stream(requests)}
    assert passes == {0: 20, 1: 4, 2: 8, 3: 12, 4: 16, 5: 20}


def test_replies_that_outgrow_the_batch_wait_and_come_out_the_same(monkeypatch):
    for module in (cached_decoder, continuous):
        monkeypatch.setattr(module, "MAX_CHUNK_TOKENS", 7)
    requests = make_requests(4, limit=45)
    model = tiny_model("llama")
    expected = [stock_reply(model, request, stop_token_ids=[]) for request in requests]

    slot_counts = []
    read = cached_decoder.CachedDecoder.read

    def counting_read(decoder, chunks):
        slot_counts.append(1 + max(max(chunk.slots) for chunk in chunks))
        read(decoder, chunks)

    monkeypatch.setattr(cached_decoder.CachedDecoder, "read", counting_read)
    writer = make_writer(CausalModel(model, "llama", CPU).model, batch_tokens=100, stop_token_ids=[])
    for index, generation, hidden_states in writer.stream(requests, keeps_states=True):
        assert generation.token_ids == expected[index][0]
        with torch.inference_mode():
            torch.testing.assert_close(model.lm_head(hidden_states), expected[index][1], atol=2e-4, rtol=1e-4)
    assert 90 < max(slot_counts) <= 100


def test_under_longrope_short_and_long_requests_share_a_call():
    requests = [Request([40, 41, 42], 6), Request([43] * 12, 8), Request([44, 45], 6), Request([46, 47] * 15, 4)]
    model = tiny_model("phi3-longrope")
    expected = [stock_reply(model, request, [])[0] for request in requests]
    writer = make_writer(CausalModel(model, "phi3", CPU).model, batch_tokens=200, stop_token_ids=[])
    assert [reply.token_ids for reply in writer.generate(requests)] == expected


def test_equal_prompts_and_a_limit_of_zero_are_served():
    model = packed_model()
    (request,) = make_requests(1)
    replies = make_writer(model, 100).generate([request, Request([], 0), request, request._replace(limit=0)])
    assert replies[0] == replies[2] and replies[0].token_ids == stock_reply(model, request)[0]
    assert replies[1] == replies[3] == ([], True)


@pytest.mark.parametrize("is_packed", [True, False])
def test_logits_that_are_not_finite_are_refused(is_packed):
    model = packed_model() if is_packed else tiny_model("llama")
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(UserError, match="The logits of the model are not finite"):
        make_writer(model, 100).generate(make_requests(2))


def test_the_decoder_keeps_no_hook_when_a_stream_is_closed():
    model = tiny_model("llama")
    stream = make_writer(model, 40).stream(make_requests(3), keeps_states=True)
    settings = model.generation_config
    next(stream)
    assert not torch.is_inference_mode_enabled()
    stream.close()
    assert model.generation_config is settings and not decoder_of(model)._forward_hooks


@pytest.mark.parametrize("sampling", [SAMPLING, Sampling(temperature=0.8)])
def test_a_sampled_reply_depends_on_its_seed_and_not_on_its_batch(sampling):
    model = packed_model()
    requests = make_requests(8)
    together = make_writer(model, 1000).generate(requests, sampling)

    assert [make_writer(model, 1000).generate([request], sampling)[0] for request in requests] == together
    assert make_writer(model, 50).generate(requests[::-1], sampling)[::-1] == together
    assert make_writer(tiny_model("llama"), 100).generate(requests, sampling) == together  # With stock `generate`.

    reseeded = [request._replace(seed=request.seed + 2**70) for request in requests]
    others = make_writer(model, 1000).generate(reseeded, sampling)
    assert sum(other != reply for other, reply in zip(others, together, strict=True)) >= 6


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 0},
        {"do_sample": True, "temperature": 1.5, "top_k": 20, "min_p": 0.2, "repetition_penalty": 3.0},
    ],
)
def test_draws_have_the_distribution_that_stock_generate_takes_from_a_models_settings(settings):
    model = tiny_model("llama", vocab_size=VOCAB_SIZE, pad_token_id=0)
    model.generation_config = GenerationConfig(**settings)
    prompt_ids = list(range(30, 130))
    options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(torch.tensor([prompt_ids]), max_new_tokens=1, **options)
    probs = output.scores[0][0].softmax(dim=0)

    draws = 4000
    sampling = Sampling.of(model.generation_config)
    token_ids = sampling.choose(output.logits[0].expand(draws, -1), [prompt_ids] * draws, range(draws))
    counts = token_ids.bincount(minlength=VOCAB_SIZE)
    assert torch.equal(counts > 0, probs > 0)
    chi_square = ((counts - draws * probs).square() / (draws * probs))[probs > 0].sum()
    degrees = int((probs > 0).sum()) - 1
    assert chi_square < degrees + 4 * (2 * degrees) ** 0.5


def test_one_seed_draws_anew_at_each_position():
    sequences = [[0] * length for length in range(1, 401)]
    token_ids = Sampling(temperature=1).choose(torch.zeros(400, 4), sequences, [5] * 400)
    assert min(Counter(token_ids.tolist())[token_id] for token_id in range(4)) > 70


def test_a_greedy_reply_takes_the_repetition_penalty_of_a_models_settings():
    model = packed_model()
    requests = make_requests(4)
    sampling = Sampling.of(GenerationConfig(repetition_penalty=5.0))
    replies = make_writer(model, 1000, []).generate(requests, sampling)
    expected = [stock_reply(model, request, [], repetition_penalty=5.0)[0] for request in requests]
    assert [reply.token_ids for reply in replies] == expected
    assert replies != make_writer(model, 1000, []).generate(requests, GREEDY)


def test_a_prompt_with_another_opening_does_not_cost_the_others_their_prefix():
    system_prompt = list(range(200))
    prompts = {0: [*system_prompt, 1, 9], 3: [7, 7, 7], 5: [*system_prompt, 2], 6: [*system_prompt, 3], 8: [8, 8]}
    assert group_by_prefix(prompts, 8, batch_tokens=400) == [(system_prompt, [0, 5, 6]), ([], [3, 8])]
    assert group_by_prefix(prompts, 8, batch_tokens=401) == [([], [0, 3, 5, 6, 8])]


@pytest.mark.parametrize("seed", range(20))
def test_every_prompt_is_in_one_group_and_goes_on_after_its_prefix(seed):
    rng = random.Random(seed)
    openings = [[rng.randrange(2) for _ in range(rng.choice([0, 3, 150, 300]))] for _ in range(3)]
    prompts = {}
    for index in range(rng.randrange(12)):
        opening = rng.choice(openings)
        prompts[index] = opening[: rng.choice([140, 300])] + [rng.randrange(2) for _ in range(rng.randint(1, 3))]

    groups = group_by_prefix(prompts, min_length=2, batch_tokens=100)
    assert sorted(index for group in groups for index in group.indices) == list(prompts)
    for prefix_ids, indices in groups:
        assert all(prompts[index][:-1][: len(prefix_ids)] == prefix_ids for index in indices)
