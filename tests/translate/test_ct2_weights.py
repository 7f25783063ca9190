"""The parameters of a converted model are counted from the file that CTranslate2's own writer makes."""

from pathlib import Path

import numpy as np
from ctranslate2.specs import ModelSpec
from hypothesis import given, settings
from hypothesis import strategies as st

from dkd.translate.ct2_weights import count_parameters

SHAPES = st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=3), max_size=5)


class _Spec(ModelSpec):
    """A model with some settings and scales, in which each array is tied to another weight."""

    name = "Spec"

    def __init__(self, arrays):
        super().__init__()
        self.heads = np.int16(4)
        self.weight_scale = np.full(7, 0.5, np.float32)
        for index, array in enumerate(arrays):
            setattr(self, f"matrix{index}", array)
            setattr(self, f"tied{index}", array)


@settings(max_examples=30)
@given(shapes=SHAPES, dtype=st.sampled_from(["float32", "float16", "int8"]), kept_share=st.floats(0, 0.99))
def test_each_learned_value_counts_once_and_a_cut_file_has_no_count(shapes, dtype, kept_share):
    arrays = [np.full(shape, index, dtype) for index, shape in enumerate(shapes)]
    spec = _Spec(arrays)
    spec.validate()
    spec.optimize()
    spec.save(".")
    assert count_parameters(Path()) == sum(array.size for array in arrays)

    # The names of the tied weights come last in the file, and are not read.
    content = Path("model.bin").read_bytes()
    end_of_values = content.index(b"weight_scale")
    Path("model.bin").write_bytes(content[: int(kept_share * end_of_values)])
    assert count_parameters(Path()) is None
