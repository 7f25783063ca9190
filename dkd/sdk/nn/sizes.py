"""Estimates a transformer's parameters, and the activations that it keeps for the backward pass, from its shape."""

from typing import NamedTuple

# A layer keeps this many vectors of its width for each token: the inputs of its norms and projections, the queries,
# keys and values, and the masks of its dropout.
_VECTORS_PER_TOKEN = 12
_CROSS_ATTENTION_VECTORS_PER_TOKEN = 6


class LayerStack(NamedTuple):
    """Describes transformer layers of one shape, each with attention and a feed-forward block of two matrices."""

    layers: int
    width: int
    feed_forward: int
    has_cross_attention: bool = False

    def parameters(self) -> int:
        """Counts the elements of the layers' weight matrices."""
        attention_blocks = 2 if self.has_cross_attention else 1
        attention = attention_blocks * 4 * self.width**2  # The query, key, value and output projections.
        feed_forward = 2 * self.width * self.feed_forward
        return self.layers * (attention + feed_forward)

    def top(self, layers: int | None) -> "LayerStack":
        """Returns a stack of at most this many of the layers, or of all of them if `layers` is None."""
        if layers is None:
            return self
        return self._replace(layers=min(layers, self.layers))

    def activations(self, tokens: float, *, is_checkpointed: bool, extra_per_layer: float = 0) -> float:
        """Counts the elements that are held at the end of the forward pass. Each layer holds `extra_per_layer` too."""
        vectors = _VECTORS_PER_TOKEN
        if self.has_cross_attention:
            vectors += _CROSS_ATTENTION_VECTORS_PER_TOKEN
        # The feed-forward block keeps its inner vector both before and after the activation.
        per_layer = tokens * (vectors * self.width + 2 * self.feed_forward) + extra_per_layer

        if is_checkpointed and self.layers:
            # Each layer keeps only its input, and one layer at a time runs again and holds all its activations.
            layer_inputs = self.layers * tokens * self.width
            return layer_inputs + per_layer
        return self.layers * per_layer
