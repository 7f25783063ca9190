"""Compares the fused output layers with ordinary layers, and their closed-form gradients with plain functions."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

from dkd.sdk.targets import blockwise
from dkd.sdk.targets.output_layer import FusedOutputLayer, OutputLayer, SmoothedOutputLayer
from dkd.sdk.targets.sparse import SparseTargets, sparsify

TOKENS = 21
VOCAB_SIZE = 50
LAYERS = ["plain", "causal", "smoothed", "smoothed with KL"]
WEIGHTS = {"ce": 0.3, "kl": 2}


@dataclass
class Case:
    hidden_states: torch.Tensor
    linear: torch.nn.Linear
    labels: torch.Tensor
    teacher_log_probs: torch.Tensor

    @property
    def teacher(self):
        return sparsify(self.teacher_log_probs, 2, 2, seed=0)

    def gradients(self, terms, weights=WEIGHTS):
        loss = sum(weights[name] * term for name, term in terms.items()) / TOKENS
        return torch.autograd.grad(loss, [self.hidden_states, *self.linear.parameters()], allow_unused=True)

    def assert_same(self, terms, expected_terms, weights=WEIGHTS):
        """Checks the terms, and the gradients of their weighted mean."""
        torch.testing.assert_close(terms, expected_terms)
        torch.testing.assert_close(self.gradients(terms, weights), self.gradients(expected_terms, weights))


@pytest.fixture
def case(monkeypatch):
    """Returns a layer with a batch whose logits take three blocks."""
    monkeypatch.setattr(blockwise, "_CPU_LOGITS_PER_BLOCK", 8 * VOCAB_SIZE)
    torch.manual_seed(0)
    linear = torch.nn.Linear(6, VOCAB_SIZE)
    torch.nn.init.normal_(linear.weight)
    return Case(
        hidden_states=torch.randn(TOKENS, 6, requires_grad=True),
        linear=linear,
        labels=torch.arange(TOKENS),
        teacher_log_probs=(1.5 * torch.randn(TOKENS, VOCAB_SIZE)).log_softmax(1),
    )


def plain_ce_and_kl(logits, labels, teacher):
    """Computes `CrossEntropyAndKL` as a plain function."""
    kl = -(teacher.probs * logits.log_softmax(1).gather(1, teacher.ids)).sum() - teacher.entropy.sum()
    return {"ce": cross_entropy(logits, labels, reduction="sum"), "kl": kl}


def plain_smoothed_ce(logits, labels):
    """Computes `SmoothedCrossEntropy` as a plain function."""
    return {"ce": cross_entropy(logits, labels, label_smoothing=0.1, reduction="sum")}


def reverse_kl_and_z_loss(logits, teacher_log_probs):
    """Computes two terms that dkd has no closed form for."""
    log_probs = logits.log_softmax(1)
    return {"kl": (log_probs.exp() * (log_probs - teacher_log_probs)).sum(), "z": logits.logsumexp(1).square().sum()}


@pytest.mark.parametrize("is_promised", [False, True])
@pytest.mark.parametrize(("scale", "cap"), [(1, None), (0.5, 2)])
def test_any_plain_function_gets_the_terms_and_gradients_of_an_ordinary_layer(case, scale, cap, is_promised):
    weights = {"kl": 2, "z": 0.1}
    layer = FusedOutputLayer(case.linear, scale, cap)
    promise = weights if is_promised else None
    terms = layer(case.hidden_states, reverse_kl_and_z_loss, case.teacher_log_probs, term_weights=promise)

    logits = scale * case.linear(case.hidden_states)
    if cap:
        logits = cap * (logits / cap).tanh()
    case.assert_same(terms, reverse_kl_and_z_loss(logits, case.teacher_log_probs), weights)


@pytest.mark.parametrize("promise", [None, WEIGHTS])
def test_a_plain_function_compiles_as_one_graph(case, promise):
    torch.compiler.reset()
    layer = FusedOutputLayer(case.linear)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    arguments = (case.hidden_states, plain_ce_and_kl, case.labels, case.teacher)
    case.assert_same(compiled(*arguments, term_weights=promise), layer(*arguments))


def test_in_inference_mode_the_terms_are_the_same(case):
    layer = OutputLayer(case.linear, cap=2)
    arguments = (case.hidden_states, case.labels, case.teacher)
    with torch.inference_mode():
        terms = layer(*arguments, **WEIGHTS)
    torch.testing.assert_close(terms, layer(*arguments, **WEIGHTS))


def test_a_frozen_weight_still_passes_the_gradient_on(case):
    case.linear.requires_grad_(False)
    fused = FusedOutputLayer(case.linear)(case.hidden_states, plain_smoothed_ce, case.labels)["ce"]
    plain = plain_smoothed_ce(case.linear(case.hidden_states), case.labels)["ce"]
    torch.testing.assert_close(*(torch.autograd.grad(loss, case.hidden_states) for loss in (fused, plain)))


def test_a_loss_that_would_get_a_wrong_gradient_is_refused(case):
    layer = FusedOutputLayer(case.linear)
    temperature = torch.nn.Parameter(torch.ones(()))
    with pytest.raises(ValueError, match="Only the logits get a gradient"):
        layer(case.hidden_states, lambda logits, labels: plain_smoothed_ce(logits / temperature, labels), case.labels)
    with pytest.raises(TypeError, match="summed over the block"):
        layer(case.hidden_states, lambda logits: {"z": logits.logsumexp(1)})
    with pytest.raises(ValueError, match="a row for each of the 21 tokens"):
        layer(case.hidden_states, plain_smoothed_ce, torch.arange(VOCAB_SIZE))
    with pytest.raises(ValueError, match="must name the terms"):
        layer(case.hidden_states, plain_ce_and_kl, case.labels, case.teacher, term_weights={"ce": 1})


@pytest.mark.parametrize("keeps_weights", [False, True])
def test_the_closed_form_of_ce_and_kl_equals_the_plain_function(case, keeps_weights):
    case.labels[-2:] = -100
    layer = OutputLayer(case.linear, 0.5, 2)
    closed_form = layer(case.hidden_states, case.labels, case.teacher, **WEIGHTS, keeps_weights=keeps_weights)
    plain = FusedOutputLayer(case.linear, 0.5, 2)(case.hidden_states, plain_ce_and_kl, case.labels, case.teacher)
    case.assert_same(closed_form, plain)


@pytest.mark.parametrize("has_teacher", [False, True])
def test_smoothed_terms_with_filler_and_every_entry_kept_are_pytorchs(case, has_teacher):
    is_real = torch.arange(TOKENS) < TOKENS - 2
    teacher = sparsify(case.teacher_log_probs, None, 1, seed=0)
    teacher.probs[~is_real] = 0
    teacher.entropy[~is_real] = 0
    layer = SmoothedOutputLayer(case.linear.weight, 0.1)
    terms = layer(case.hidden_states, case.labels, is_real, teacher if has_teacher else None)

    logits = case.hidden_states[is_real] @ case.linear.weight.T
    plain = plain_smoothed_ce(logits, case.labels[is_real])
    if has_teacher:
        plain["kl"] = kl_div(logits.log_softmax(1), case.teacher_log_probs[is_real], log_target=True, reduction="sum")
    case.assert_same(terms, plain)


def test_a_row_of_zeros_adds_nothing(case):
    empty = SparseTargets(*map(torch.zeros_like, case.teacher))
    loss = SmoothedOutputLayer(case.linear.weight, 0)(case.hidden_states, case.labels, None, empty)["kl"]
    gradients = torch.autograd.grad(loss, (case.hidden_states, case.linear.weight))
    assert loss == 0 and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("layer", LAYERS)
def test_no_tensor_holds_all_the_logits(case, layer):
    teacher = case.teacher
    with torch.profiler.profile(record_shapes=True) as profile:
        sum(make_loss(layer, case.linear)(case.hidden_states, case.labels, teacher).values()).backward()
    rows = {shape[0] for event in profile.events() for shape in event.input_shapes if shape[1:] == [VOCAB_SIZE]}
    assert max(rows) == TOKENS // 3


def make_loss(name, linear):
    """Returns one of the ways to use a fused output layer, as a function of hidden states, labels and a teacher."""
    plain = FusedOutputLayer(linear)
    causal = OutputLayer(linear)
    smoothed = SmoothedOutputLayer(linear.weight, 0)
    losses = {
        "plain": lambda hidden_states, labels, teacher: plain(hidden_states, plain_ce_and_kl, labels, teacher),
        "causal": lambda hidden_states, labels, teacher: causal(hidden_states, labels, teacher, ce=1, kl=1),
        "smoothed": lambda hidden_states, labels, teacher: smoothed(hidden_states, labels),
        "smoothed with KL": lambda hidden_states, labels, teacher: smoothed(hidden_states, labels, None, teacher),
    }
    return losses[name]


@pytest.mark.parametrize("layer", LAYERS)
def test_in_bf16_the_output_layers_gradient_is_as_exact_in_many_blocks_as_in_one(monkeypatch, layer):
    torch.manual_seed(0)
    hidden_states = torch.randn(2048, 16).bfloat16()
    weight = (0.1 * torch.randn(32, 16)).bfloat16()
    labels = torch.randint(32, (2048,))
    teacher = sparsify(torch.randn(2048, 32).log_softmax(dim=1), 3, 2, seed=0)

    def gradient(dtype, tokens_per_block):
        monkeypatch.setattr(blockwise, "_CPU_LOGITS_PER_BLOCK", 32 * tokens_per_block)
        linear = torch.nn.Linear(16, 32, bias=False)
        linear.weight = torch.nn.Parameter(weight.to(dtype))
        terms = make_loss(layer, linear)(hidden_states.to(dtype), labels, teacher)
        return torch.autograd.grad(sum(terms.values()), linear.weight)[0].float()

    exact = gradient(torch.float32, 2048)
    error_in_one_block = (gradient(torch.bfloat16, 2048) - exact).norm()
    error_in_many_blocks = (gradient(torch.bfloat16, 8) - exact).norm()
    assert error_in_many_blocks < 1.3 * error_in_one_block


@pytest.mark.parametrize("layer", LAYERS)
def test_in_fp16_a_loss_scale_multiplies_the_gradient(case, layer):
    def gradient(dtype, loss_scale):
        hidden_states = case.hidden_states.detach().to(dtype).requires_grad_()
        terms = make_loss(layer, case.linear.to(dtype))(hidden_states, case.labels, case.teacher)
        scaled_loss = loss_scale * sum(terms.values()) / TOKENS
        return torch.autograd.grad(scaled_loss, hidden_states)[0].float() / loss_scale

    exact = gradient(torch.float32, 1)
    assert (gradient(torch.float16, 2**14) - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_output_layer_equals_a_linear_layer_and_pytorchs_cross_entropy(dtype, tolerance, smoothing):
    """The reference is in fp64. A sum of 14,000 terms in fp32 is off by about 1e-5 on some processors."""
    torch.manual_seed(0)
    weight, labels = torch.nn.Parameter(torch.randn(14_000, 8).to(dtype) + 0.5), torch.randint(14_000, (1402,))
    states = torch.randn(1402, 8).to(dtype).requires_grad_()  # Three blocks, of unequal size.
    ours, logits = SmoothedOutputLayer(weight, smoothing)(states, labels)["ce"], states.double() @ weight.double().T
    plain = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="sum")
    torch.testing.assert_close(ours, plain.float(), atol=0, rtol=tolerance / 10)
    for mine, theirs in zip(
        *(torch.autograd.grad(0.3 * loss, (states, weight)) for loss in (ours, plain)), strict=True
    ):
        assert (mine - theirs).norm() < tolerance * theirs.norm()


def test_a_label_too_unlikely_for_fp32_has_a_finite_loss_and_its_exact_gradient():
    states = torch.ones(1, 1, requires_grad=True)
    loss = SmoothedOutputLayer(torch.nn.Parameter(torch.tensor([[0.0], [500]])), 0)(states, torch.tensor([0]))["ce"]
    assert (loss.item(), torch.autograd.grad(loss, states)[0].item()) == pytest.approx((87.3, 500), abs=0.1)


@pytest.mark.parametrize("layer", LAYERS)
def test_one_compilation_serves_any_number_of_tokens(layer):
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    loss = make_loss(layer, torch.nn.Linear(6, VOCAB_SIZE, bias=False))
    compiled = torch.compile(loss, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (16, 24, 40):
        teacher = sparsify(torch.randn(tokens, VOCAB_SIZE).log_softmax(1), 2, 2, seed=0)
        compiled(torch.randn(tokens, 6, requires_grad=True), torch.arange(tokens), teacher)
    assert len(graphs) == 1
