"""The parameters of a transformer and the activations that it keeps for the backward pass, from its shape alone."""

from typing import NamedTuple

# What a layer keeps of each token, in multiples of its width: the inputs of its norms and projections, the queries,
# keys and values, and the masks of its dropout.
_WIDTHS_KEPT, _WIDTHS_KEPT_FOR_CROSS_ATTENTION = 12, 6


class Stack(NamedTuple):
    """Layers of one shape, each with attention and a feed-forward block of two matrices."""

    layers: int
    width: int
    feed_forward: int
    has_cross_attention: bool = False

    def parameters(self) -> int:
        attention = 4 * self.width**2 * (2 if self.has_cross_attention else 1)
        return self.layers * (attention + 2 * self.width * self.feed_forward)

    def top(self, layers: int | None) -> "Stack":
        """Returns so many of its layers. None stands for all."""
        return self if layers is None else self._replace(layers=min(layers, self.layers))

    def activations(self, tokens: float, *, is_checkpointed: bool, more_a_layer: float = 0) -> float:
        """Returns the numbers that are kept at the end of the forward pass, with any `more_a_layer`."""
        widths = _WIDTHS_KEPT + (_WIDTHS_KEPT_FOR_CROSS_ATTENTION if self.has_cross_attention else 0)
        in_a_layer = tokens * (widths * self.width + 2 * self.feed_forward) + more_a_layer
        if is_checkpointed and self.layers:
            return self.layers * tokens * self.width + in_a_layer
        return self.layers * in_a_layer
