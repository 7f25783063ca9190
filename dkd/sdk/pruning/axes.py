"""Describes the ways in which a stock model can be cut, and finds the weights that each of them changes."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from huggingface_hub.errors import StrictDataclassError

ModelShape = Mapping[str, int]
"""Maps an axis's name to the number of its units that are kept. An axis that is not named stays whole."""


@dataclass(frozen=True)
class PruningAxis:
    """One size of a model that its configuration sets, such as the number of neurons in each feed-forward block."""

    name: str
    size: int
    """The number of units that the model has: neurons, groups of heads, channels or tokens."""
    configure: Callable[[Any, int], None]
    """Changes a configuration in place, so that it has this many units."""
    readers: tuple[str, ...] = ()
    """The last names of the linear layers whose inputs are the units, such as `down_proj`.

    Each such layer's block chooses its own units. With no readers, the whole model shares one choice.
    """
    step: int = 1
    """A search for a shape keeps a multiple of this many units."""
    is_tiled: bool = False
    """Whether a fused weight lists all the units several times over. Otherwise each unit's rows lie together."""
    is_residual: bool = False
    """Whether the units are the channels that pass from layer to layer. The norms over them must be RMS norms."""

    def positions(self, units: torch.Tensor, length: int) -> torch.Tensor:
        """Returns where these units are, along a weight's dimension of this length."""
        positions = torch.arange(length)
        if self.is_tiled:
            return positions.view(-1, self.size)[:, units].flatten()
        return positions.view(self.size, -1)[units].flatten()


@dataclass(frozen=True)
class PrunableLayers:
    """The list of a model's layers, of which some may be left out."""

    name: ClassVar[str] = "layers"
    step: ClassVar[int] = 1

    path: str
    """The name of the `nn.ModuleList` in the model."""
    size: int
    keep: Callable[[Any, list[int]], None]
    """Cuts a model down to the layers with these indices, in place. See `keep_layers`."""


@dataclass(frozen=True)
class Prunable:
    """A stock model's configuration, with the ways in which it can be cut. It holds no weights."""

    config: Any
    model_class: Any
    """What builds the model with `from_config`, such as `AutoModelForCausalLM`."""
    axes: Sequence[PruningAxis]
    stack: PrunableLayers | None = None

    @property
    def sizes(self) -> dict[str, int]:
        """The shape of the whole model."""
        return {axis.name: axis.size for axis in (*self.axes, self.stack) if axis}

    def configured(self, shape: ModelShape) -> Any:
        """Returns the configuration of a model of this shape, apart from its number of layers."""
        config = copy.deepcopy(self.config)
        for axis in self.axes:
            if shape.get(axis.name, axis.size) != axis.size:
                axis.configure(config, shape[axis.name])
        return config

    def objection_to(self, shape: ModelShape) -> str | None:
        """Returns why `transformers` would not load a model of this shape, or None if it would."""
        config = self.configured(shape)
        try:
            type(config).from_dict(config.to_dict())
        except (ValueError, StrictDataclassError) as error:
            return str(error.__cause__ or error)
        return None

    def parameter_count(self, shape: ModelShape) -> int:
        """Returns the size of a model of this shape. It is exact if the model's layers are all alike."""
        shares = {name: shape.get(name, size) / size for name, size in self.sizes.items()}
        total = sum(count * math.prod(shares[name] for name in names) for names, count in self._counts_by_axes.items())
        return round(total)

    @cached_property
    def _counts_by_axes(self) -> dict[tuple[str, ...], int]:
        """The number of parameters that scale with each combination of axes."""
        counts: dict[tuple[str, ...], int] = defaultdict(int)
        for name, parameter in self._skeleton(self.config).named_parameters():
            axis_names = [axis.name for axis in self.axes for _ in self.dimensions[axis.name].get(name, ())]
            if self.stack and name.startswith(f"{self.stack.path}."):
                axis_names.append(self.stack.name)
            counts[tuple(axis_names)] += parameter.numel()
        return counts

    @cached_property
    def dimensions(self) -> dict[str, dict[str, list[int]]]:
        """For each axis, the dimensions of each weight that run along it. They are those that grow when it does."""
        weights = self._skeleton(self.config).state_dict()
        dimensions_by_axis = {}
        for axis in self.axes:
            doubled_weights = self._skeleton(self.configured({axis.name: 2 * axis.size})).state_dict()
            dimensions = {}
            for name, weight in weights.items():
                grown = [index for index, size in enumerate(weight.shape) if size != doubled_weights[name].shape[index]]
                if grown:
                    dimensions[name] = grown
            dimensions_by_axis[axis.name] = dimensions
        return dimensions_by_axis

    def sites(self, axis: PruningAxis) -> dict[str, str]:
        """Returns the site that chooses the units of each of the axis's weights: a reader's name, or the axis's own."""
        weight_names = self.dimensions[axis.name]
        if not axis.readers:
            return dict.fromkeys(weight_names, axis.name)

        suffixes = tuple(f".{reader}.weight" for reader in axis.readers)
        readers = [name.removesuffix(".weight") for name in weight_names if name.endswith(suffixes)]
        reader_by_block = {block: reader for reader in readers for block in _enclosing_modules(reader)}
        # A weight belongs to the reader in the smallest module that holds both.
        return {
            name: next(reader_by_block[block] for block in _enclosing_modules(name) if block in reader_by_block)
            for name in weight_names
        }

    def norms(self, axis: PruningAxis, model: Any) -> list[str]:
        """Returns the names of the model's norms over a residual axis."""
        modules = [name.removesuffix(".weight") for name in self.dimensions[axis.name] if name.endswith(".weight")]
        return [name for name in modules if "Norm" in type(model.get_submodule(name)).__name__]

    def _skeleton(self, config: Any) -> Any:
        with torch.device("meta"):
            return self.model_class.from_config(copy.deepcopy(config))


def _enclosing_modules(name: str) -> list[str]:
    """Returns the names of the modules around a module or a weight, from the innermost."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]
