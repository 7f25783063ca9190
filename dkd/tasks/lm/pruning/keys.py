"""Declares the recipe keys `student.prune.*` of `task: lm`."""

from dkd.api import Count, Positive, Section


class Prune(Section):
    """Holds the keys `student.prune.*`, which cut the student out of `student.model`, or else out of the teacher."""

    size: Positive | None = None
    """[Prune](../guides/pruning.md) to this share of the model's parameters, up to 1, or to this many, as `50e6`."""
    neurons: Count | None = None
    """Keep this many neurons in each feed-forward block. Unset: all, or as many as suit `student.prune.size`."""
    heads: Count | None = None
    """Keep this many attention heads in each layer. Heads that share their keys stay or go together."""
    width: Count | None = None
    """Keep this many channels of the hidden states."""
    layers: Count | None = None
    """Keep this many layers."""
    vocabulary: bool = False
    """Keep only the tokens that the training data uses, and those that let the student write any other text."""
    examples: Count = 128
    """Importance is measured on this many training sequences. Shapes are compared on half as many of validation's."""

    @property
    def fixed_sizes(self) -> dict[str, int]:
        """The sizes that the recipe gives, by their axis."""
        sizes = {"neurons": self.neurons, "heads": self.heads, "width": self.width, "layers": self.layers}
        return {name: size for name, size in sizes.items() if size}

    @property
    def needs_importance(self) -> bool:
        return bool(self.size or self.fixed_sizes)

    @property
    def is_on(self) -> bool:
        return self.needs_importance or self.vocabulary
