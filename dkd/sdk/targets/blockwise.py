"""Sums any loss over an output layer's logits, one block of tokens at a time, so that they never all exist at once.

Autograd would keep every block for the backward pass. So this module takes the layer's gradients itself, in one of two
ways. If the ratio of the loss terms is known in advance, it takes them in the forward pass, while a block's logits are
at hand. That costs the same three matrix products as an ordinary layer. Otherwise it computes the logits again in the
backward pass, which costs a fourth.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dkd.torch_internals import tree_leaves, tree_map_only

_CPU_LOGITS_PER_BLOCK = 1 << 23
_GPU_LOGITS_PER_BLOCK = 1 << 27
_ROWS_IN_CPU_CACHE = 2048

Terms = dict[str, torch.Tensor]
"""Maps the name of each loss term to its sum over some tokens, a scalar."""
TermWeights = Mapping[str, float | torch.Tensor]


class BlockLoss(ABC):
    """Computes loss terms on a block of logits, [tokens, vocab_size], and their gradient with respect to the logits.

    `targets` has whatever else the loss needs, with its tensors cut down to the block's tokens. A loss may overwrite
    the logits, which saves a block's worth of memory.
    """

    term_names: tuple[str, ...]

    @abstractmethod
    def terms_and_gradient(
        self, logits: torch.Tensor, targets: Sequence[Any], term_weights: TermWeights
    ) -> tuple[Terms, torch.Tensor]:
        """Returns the unweighted terms, and the gradient of their weighted sum, which is shaped like the logits."""

    def terms(self, logits: torch.Tensor, targets: Sequence[Any]) -> Terms:
        """Returns the terms alone. A loss with several terms should override this to skip the gradient."""
        terms, _ = self.terms_and_gradient(logits, targets, dict.fromkeys(self.term_names, 1))
        return terms

    def logits_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the type that the loss wants its logits in, given the type that the layer computes in."""
        # Near the teacher, the gradient is a small difference of large probabilities, which 16 bits would lose.
        return torch.float32

    # A loss with a part that is linear in the logits can leave that part out of each block's gradient, and add it
    # far more cheaply in these two methods.

    def initial_weight_gradient(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns the fp32 tensor that the blocks' gradients for the weight are added to."""
        return torch.zeros_like(weight, dtype=torch.float32)

    def hidden_states_gradient(self, grad_logits: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Returns the gradient of a block's hidden states, as [tokens, width]."""
        return grad_logits @ weight


@dataclass
class AutogradLoss(BlockLoss):
    """Wraps a plain differentiable function, `function(logits, *targets)`, and leaves its gradient to autograd."""

    function: Callable[..., Terms]
    term_names: tuple[str, ...]

    @classmethod
    def of(
        cls, function: Callable[..., Terms], hidden_states: torch.Tensor, vocab_size: int, targets: Sequence[Any]
    ) -> "AutogradLoss":
        """Tries the function on one token, to learn its terms' names and check that it uses no trainable tensor."""
        for target in tree_leaves(targets):
            if isinstance(target, torch.Tensor) and target.shape[:1] != hidden_states.shape[:1]:
                raise ValueError(
                    f"Each target needs a row for each of the {len(hidden_states)} tokens, and one has the shape "
                    f"{tuple(target.shape)}. Bind any other tensor to the loss with functools.partial."
                )

        # The trial has one row, or none if the batch has no tokens.
        logits = hidden_states.new_zeros(hidden_states[:1].shape[0], vocab_size, dtype=torch.float32)
        terms = function(logits, *_slice_targets(targets, 0, 1))
        if not isinstance(terms, dict) or any(term.ndim for term in terms.values()):
            raise TypeError("A loss must return a dict of its terms, each summed over the block's tokens to a scalar.")
        if any(term.requires_grad for term in terms.values()):
            raise ValueError(
                "Only the logits get a gradient from a fused output layer, and this loss uses another tensor that "
                "requires one. Detach that tensor, or apply it to the hidden states before the layer."
            )
        return cls(function, tuple(terms))

    def terms(self, logits: torch.Tensor, targets: Sequence[Any]) -> Terms:
        return self.function(logits, *targets)

    def terms_and_gradient(
        self, logits: torch.Tensor, targets: Sequence[Any], term_weights: TermWeights
    ) -> tuple[Terms, torch.Tensor]:
        def weighted_sum(logits: torch.Tensor) -> Any:
            terms = self.function(logits, *targets)
            return sum(term_weights[name] * term for name, term in terms.items()), terms

        # Unlike `torch.autograd.grad`, this can be traced by the compiler.
        gradient, terms = torch.func.grad(weighted_sum, has_aux=True)(logits)
        return terms, gradient


def blockwise_loss(
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    loss: BlockLoss,
    targets: Sequence[Any],
    *,
    term_weights: Mapping[str, float] | None = None,
    cap: float | None = None,
) -> Terms:
    """Returns the loss's terms, unweighted and summed over all tokens, for logits = hidden_states · weightᵀ.

    `hidden_states` is [tokens, width], and `weight` is [vocab_size, width]. Every tensor in `targets` has a row for
    each token. With a `cap`, the loss is given cap · tanh(logits / cap).

    `term_weights` is a promise that the caller will add the terms up in that ratio, which lets the gradients be taken
    in the forward pass. In any other ratio, the gradient is wrong. A single term needs no such promise.
    """
    if term_weights is not None and (set(term_weights) != set(loss.term_names) or not any(term_weights.values())):
        raise ValueError(
            f"The weights must name the terms {loss.term_names}, and not all be 0. They are {term_weights}."
        )
    if len(loss.term_names) == 1:
        term_weights = dict.fromkeys(loss.term_names, 1)

    blocks = _Blocks(loss, targets, cap)
    if not torch.is_grad_enabled():
        sums = blocks.sums(hidden_states, weight)
    elif term_weights is None:
        sums = _GradientsInBackward.apply(hidden_states, weight, blocks)
    else:
        sums = _GradientsInForward.apply(hidden_states, weight, blocks, term_weights)
    return {name: sums[index] for index, name in enumerate(loss.term_names)}


class _SumsAndGradients(NamedTuple):
    sums: torch.Tensor
    """The terms, in the order of their names."""
    grad_hidden_states: torch.Tensor
    grad_weight: torch.Tensor | None
    """This is in fp32, or None for a frozen weight."""


@dataclass
class _Blocks:
    """Runs a loss over the blocks of a batch's logits."""

    loss: BlockLoss
    targets: Sequence[Any]
    cap: float | None

    def sums(self, hidden_states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Returns the terms, in the order of their names."""
        sums = hidden_states.new_zeros(len(self.loss.term_names), dtype=torch.float32)
        for block, targets in self._split(hidden_states, len(weight)):
            sums = sums + self._stack(self.loss.terms(self._logits(block, weight), targets))
        return sums

    def sums_and_gradients(
        self, hidden_states: torch.Tensor, weight: torch.Tensor, term_weights: TermWeights, *, trains_weight: bool
    ) -> _SumsAndGradients:
        """Returns the terms, and the gradients of their weighted sum.

        `weight` is the output layer's matrix, which gets a gradient only if `trains_weight`. `term_weights` has
        the factor
        of each loss term.
        """
        sums = hidden_states.new_zeros(len(self.loss.term_names), dtype=torch.float32)
        grad_weight = self.loss.initial_weight_gradient(weight) if trains_weight else None
        grad_blocks = []
        for block, targets in self._split(hidden_states, len(weight)):
            terms, grad_logits = self._differentiate(block, weight, targets, term_weights)
            sums = sums + self._stack(terms)
            grad_blocks.append(self.loss.hidden_states_gradient(grad_logits, weight))
            if grad_weight is not None:
                _add_product(grad_weight, grad_logits.T, block)
            del grad_logits  # Otherwise it would still be held while the next block's logits are computed.
        return _SumsAndGradients(sums, torch.cat(grad_blocks), grad_weight)

    def _split(self, hidden_states: torch.Tensor, vocab_size: int) -> Iterator[tuple[torch.Tensor, Sequence[Any]]]:
        """Yields each block's hidden states and targets."""
        start = 0
        for block in split_into_blocks(hidden_states, vocab_size):
            stop = start + block.shape[0]
            yield block, _slice_targets(self.targets, start, stop)
            start = stop

    def _logits(self, block: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        logits = (block @ weight.T).to(self.loss.logits_dtype(block.dtype))
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits

    def _differentiate(
        self, block: torch.Tensor, weight: torch.Tensor, targets: Sequence[Any], term_weights: TermWeights
    ) -> tuple[Terms, torch.Tensor]:
        """Returns a block's terms, and their gradient with respect to block · weightᵀ, in the layer's type."""
        logits = (block @ weight.T).to(self.loss.logits_dtype(block.dtype))
        if self.cap:
            tanh = logits.div_(self.cap).tanh_()
            cap_derivative = 1 - tanh.square()
            terms, grad_logits = self.loss.terms_and_gradient(tanh.mul_(self.cap), targets, term_weights)
            grad_logits = cap_derivative.mul_(grad_logits)
        else:
            terms, grad_logits = self.loss.terms_and_gradient(logits, targets, term_weights)
        return terms, grad_logits.to(block.dtype)

    def _stack(self, terms: Terms) -> torch.Tensor:
        return torch.stack([terms[name] for name in self.loss.term_names])


class _GradientsInForward(torch.autograd.Function):
    """Takes the gradients of the weighted terms in the forward pass, and only rescales them in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden_states: torch.Tensor, weight: torch.Tensor, blocks: _Blocks, term_weights: Mapping[str, float]
    ) -> torch.Tensor:
        """Returns the terms' sums. `weight` is the output layer's matrix, and `term_weights` has each term's factor."""
        result = blocks.sums_and_gradients(hidden_states, weight, term_weights, trains_weight=ctx.needs_input_grad[1])
        ctx.weights = [term_weights[name] for name in blocks.loss.term_names]
        ctx.save_for_backward(result.grad_hidden_states, result.grad_weight)
        return result.sums

    @staticmethod
    def backward(ctx: Any, grad_sums: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_hidden_states, grad_weight = ctx.saved_tensors

        # `grad_sums` is the promised weights times one factor, which includes the mean's divisor and fp16's loss scale.
        # Projecting `grad_sums` on the weights recovers that factor, even where some of the weights are 0.
        dot_product = sum(term_weight * grad_sums[index] for index, term_weight in enumerate(ctx.weights))
        factor = dot_product / sum(term_weight**2 for term_weight in ctx.weights)

        if grad_weight is not None:
            grad_weight = (grad_weight * factor).to(grad_hidden_states.dtype)
        return grad_hidden_states * factor, grad_weight, None, None


class _GradientsInBackward(torch.autograd.Function):
    """Computes the logits again in the backward pass, once it is known how the terms were weighted."""

    @staticmethod
    def forward(ctx: Any, hidden_states: torch.Tensor, weight: torch.Tensor, blocks: _Blocks) -> torch.Tensor:
        ctx.blocks = blocks
        ctx.save_for_backward(hidden_states, weight)
        return blocks.sums(hidden_states, weight)

    @staticmethod
    def backward(ctx: Any, grad_sums: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden_states, weight = ctx.saved_tensors
        # The gradient of each term's sum is the factor that the caller gave that term.
        term_weights = {name: grad_sums[index] for index, name in enumerate(ctx.blocks.loss.term_names)}
        result = ctx.blocks.sums_and_gradients(
            hidden_states, weight, term_weights, trains_weight=ctx.needs_input_grad[1]
        )
        grad_weight = None if result.grad_weight is None else result.grad_weight.to(weight.dtype)
        return result.grad_hidden_states, grad_weight, None


def _slice_targets(targets: Sequence[Any], start: int, stop: int) -> Sequence[Any]:
    """Returns the targets with every tensor in them, however nested, cut down to these rows.

    The bounds are not passed as a `slice` object, which would make the compiler specialize on the number of tokens.
    """
    return tree_map_only(torch.Tensor, lambda tensor: tensor[start:stop], targets)


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Adds `left @ right` to an fp32 `total`. A total in 16 bits would be rounded again with every block."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif total.is_cuda and not torch.compiler.is_compiling():
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    elif left.dtype == torch.float16:
        # In fp16, even one block's product could overflow.
        total.addmm_(left.float(), right.float())
    elif torch.compiler.is_compiling():
        total.add_(left @ right)
    else:
        # A few rows at a time stay in a CPU's cache, and leave no large hole in its heap.
        for total_rows, left_rows in zip(total.split(_ROWS_IN_CPU_CACHE), left.split(_ROWS_IN_CPU_CACHE), strict=True):
            total_rows.add_(left_rows @ right)


def split_into_blocks(hidden_states: torch.Tensor, vocab_size: int) -> Sequence[torch.Tensor]:
    """Splits [tokens, width] into blocks of about equal size, so that the logits of one block take little memory."""
    limit = _logits_per_block(hidden_states.device)
    block_count = (hidden_states.shape[0] * vocab_size + limit - 1) // limit
    return hidden_states.chunk(max(1, block_count))


def output_layer_bytes(
    tokens: int, vocab_size: int, width: int, dtype: torch.dtype, device: torch.device, *, is_trainable: bool
) -> int:
    """Estimates the memory that a fused output layer takes: a block of logits, and its weight's gradient twice.

    The logits and the gradient each exist both in fp32 and in `dtype`. The gradient counts twice because the backward
    pass makes a rescaled copy of it.
    """
    logit_count = min(tokens * vocab_size, _logits_per_block(device))
    gradient_elements = 2 * vocab_size * width if is_trainable else 0
    bytes_in_both_types = torch.float32.itemsize + dtype.itemsize
    return bytes_in_both_types * (logit_count + gradient_elements)


def _logits_per_block(device: torch.device) -> int:
    return _CPU_LOGITS_PER_BLOCK if device.type == "cpu" else _GPU_LOGITS_PER_BLOCK
