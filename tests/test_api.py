import json

import pytest

from dkd import api
from tests.conftest import column


def overrides(project):
    return {
        "data.root": project.data,
        "cache": {"dir": project.cache},
        "output": project.output,
        "tracking.uri": "none",
    }


def test_a_recipe_is_run_from_python(cached, finished, capsys):
    more = {"train.steps": 3, "data.test": ["test"], "student.bidirectional": True, "train.patience": None}
    results = api.run(cached.recipe, overrides(cached) | more, ranks=2)
    assert results == json.loads((cached.output / "results.json").read_text())
    assert (results["steps"], results["world_size"]) == (3, 2)
    assert column(cached.output, "loss")[0] == pytest.approx(column(finished.output, "loss")[0], abs=1e-4)
    assert "Training" in capsys.readouterr().err


def test_a_mistake_is_raised_with_its_message():
    with pytest.raises(api.UserError, match=r"^the overrides: unknown key train.step. Did you mean train.steps\?$"):
        api.run("translation/smoke", {"train.step": 3})
