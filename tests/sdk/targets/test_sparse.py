import pytest
import torch

from dkd.sdk.targets import output_layer, sparse
from dkd.sdk.targets.sparse import SparseTargets, kl_divergence, log_probs_at, sparsify
from dkd.tasks.translation.losses import OutputLayer

TOKENS, WORDS = 21, 50


@pytest.fixture
def case(monkeypatch):
    monkeypatch.setattr(sparse, "_LOGITS_ON_A_CPU", 8 * WORDS)  # Three blocks.
    torch.manual_seed(0)
    states, weight = torch.randn(TOKENS, 6, requires_grad=True), torch.nn.Parameter(torch.randn(WORDS, 6))
    return states, weight, (1.5 * torch.randn(TOKENS, WORDS)).log_softmax(1)


def plain_kl(states, weight, teacher):
    return torch.nn.functional.kl_div((states @ weight.T).log_softmax(1), teacher, log_target=True, reduction="sum")


def dense(targets):
    return torch.zeros(TOKENS, WORDS).scatter_add(1, targets.ids, targets.probs)


def test_with_every_entry_kept_the_terms_and_gradients_are_pytorchs(case):
    (states, weight, teacher), labels = case, torch.arange(TOKENS)
    ours = OutputLayer(weight, 0.1)(states, labels, None, sparsify(teacher, None, 1, seed=0))
    ce = torch.nn.functional.cross_entropy(states @ weight.T, labels, label_smoothing=0.1, reduction="sum")
    plain = {"ce": ce, "kd": plain_kl(*case)}
    torch.testing.assert_close(ours, plain)
    gradients = (torch.autograd.grad(terms["ce"] + 3 * terms["kd"], (states, weight)) for terms in (ours, plain))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("top_k", [0, 4])
def test_the_stored_distribution_is_the_teachers_on_average_and_top_k_alone_is_not(case, top_k):
    teacher = case[2]
    draws = torch.stack([dense(sparsify(teacher, top_k, 4, seed)) for seed in range(1000)])
    torch.testing.assert_close(draws.sum(2), torch.ones(1000, TOKENS))
    assert (draws.mean(0) - teacher.exp()).abs().max() < 0.015
    head = teacher.exp().topk(top_k + 4).values
    assert (head / head.sum(1, keepdim=True) - head).max() > 0.05


def test_a_row_of_zeros_adds_nothing(case):
    states, weight, teacher = case
    empty = SparseTargets(*map(torch.zeros_like, sparsify(teacher, 2, 2, seed=0)))
    loss = kl_divergence(log_probs_at(states, weight, empty.ids), empty).sum()
    assert loss == 0 and not any(gradient.any() for gradient in torch.autograd.grad(loss, (states, weight)))


def test_no_tensor_holds_all_the_logits(case):
    states, weight, teacher = case
    ids = sparsify(teacher, 2, 2, seed=0).ids
    with torch.profiler.profile(record_shapes=True) as profile:
        log_probs_at(states, weight, ids).sum().backward()
    rows = {shape[0] for event in profile.events() for shape in event.input_shapes if shape[1:] == [WORDS]}
    assert max(rows) == TOKENS // 3


@pytest.mark.parametrize("layer", ["lm", "translation", "translation with a teacher"])
def test_in_bf16_the_output_layers_gradient_is_as_exact_in_many_blocks_as_in_one(monkeypatch, layer):
    torch.manual_seed(0)
    states, weight = torch.randn(2048, 16).bfloat16(), (0.1 * torch.randn(32, 16)).bfloat16()
    labels = torch.randint(32, (2048,))
    teacher = sparsify(torch.randn(2048, 32).log_softmax(dim=1), 3, 2, seed=0)

    def gradient(dtype, tokens_a_block):
        monkeypatch.setattr("dkd.sdk.targets.sparse._LOGITS_ON_A_CPU", 32 * tokens_a_block)
        linear = torch.nn.Linear(16, 32, bias=False)
        linear.weight = torch.nn.Parameter(weight.to(dtype))
        if layer == "lm":
            terms = output_layer.OutputLayer(linear)(states.to(dtype), labels, teacher, ce=1, kl=1)
        else:
            taught = teacher if "teacher" in layer else None
            terms = OutputLayer(linear.weight, 0)(states.to(dtype), labels, None, taught)
        return torch.autograd.grad(sum(terms.values()), linear.weight)[0].float()

    exact = gradient(torch.float32, 2048)
    in_one, in_many = ((gradient(torch.bfloat16, tokens) - exact).norm() for tokens in (2048, 8))
    assert in_many < 1.3 * in_one
