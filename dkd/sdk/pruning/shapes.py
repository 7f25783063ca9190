"""Lists a few shapes of one size, each of which spreads the cut over a model's axes in another way."""

from collections.abc import Collection, Iterator, Mapping

from dkd.sdk.pruning.axes import ModelShape, Prunable

_SPREADS: tuple[Mapping[str, int], ...] = (
    {"neurons": 2},
    {"neurons": 2, "heads": 1},
    {"neurons": 2, "width": 1},
    {"neurons": 2, "layers": 1},
    {"neurons": 2, "heads": 1, "width": 1},
    {"neurons": 2, "heads": 1, "width": 1, "layers": 1},
)
"""Each gives some axes an exponent. For a share s, an axis keeps s to that power of its units.

Neurons are always cut hardest, since a model misses them least.
"""
_SHARES = 200
"""So many shares between 1 and 0 are tried."""
_MIN_FILL = 0.9


def candidate_shapes(
    prunable: Prunable, max_parameters: int, fixed: ModelShape, free_axes: Collection[str]
) -> list[dict[str, int]]:
    """Returns the largest shape of each spread that has at most `max_parameters`. There may be none so small.

    Every shape has the `fixed` sizes, and cuts only the `free_axes` besides.
    """
    candidates = []
    for spread in _SPREADS:
        exponents = {name: exponent for name, exponent in spread.items() if name in free_axes}
        for shape in _ever_smaller_shapes(prunable, fixed, exponents):
            if prunable.parameter_count(shape) <= max_parameters and not prunable.objection_to(shape):
                if "neurons" in exponents:
                    shape = _with_most_neurons(prunable, shape, max_parameters)
                if shape not in candidates:
                    candidates.append(shape)
                break

    # An axis with few possible sizes can leave much of the budget unspent.
    largest_count = max(map(prunable.parameter_count, candidates), default=0)
    return [shape for shape in candidates if prunable.parameter_count(shape) >= _MIN_FILL * largest_count]


def _ever_smaller_shapes(
    prunable: Prunable, fixed: ModelShape, exponents: Mapping[str, int]
) -> Iterator[dict[str, int]]:
    axes = [axis for axis in (*prunable.axes, prunable.stack) if axis and axis.name in exponents]
    whole_shape = prunable.sizes | dict(fixed)
    yield whole_shape

    for numerator in reversed(range(1, _SHARES)):
        shape = dict(whole_shape)
        for axis in axes:
            units = axis.size * (numerator / _SHARES) ** exponents[axis.name]
            shape[axis.name] = min(axis.size, axis.step * max(1, round(units / axis.step)))
        yield shape


def _with_most_neurons(prunable: Prunable, shape: dict[str, int], max_parameters: int) -> dict[str, int]:
    """Spends on neurons whatever the coarser axes have left of the budget."""
    (axis,) = (axis for axis in prunable.axes if axis.name == "neurons")
    for count in range(shape[axis.name] + axis.step, axis.size + 1, axis.step):
        larger_shape = shape | {axis.name: count}
        if prunable.parameter_count(larger_shape) > max_parameters:
            break
        shape = larger_shape
    return shape
