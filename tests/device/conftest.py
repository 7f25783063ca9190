import pytest

from tests.faults.jobs import new_project
from tests.tasks.vqa.projects import PLAIN

VARIANTS = {
    "translation": ["student.nst_head=true"],
    "translation-matrices": ["cache.store=matrices", "student.bidirectional=false"],
    "translation-word-level": ["loss.kd=1", "data.generated_weight=0", "teacher.translator={student}"],
    "retrieval": ["student.retrieval=given", "student.dropout=0", "train.steps=10"],
    "vqa": [],
    "vqa-text-states": ["cache.text_states=true", "student.text_layers_trained=0"],
    "vqa-lxmert": [*PLAIN, "student.text_encoder=null", "student.text_layers_trained=null"],
    "vqa-visualbert": ["student.architecture=visualbert", "loss.cls=0", "loss.object=0"],
    "vqa-vl-bert": ["student.architecture=vl-bert", "loss.cls=0", "loss.object=0"],
    "lm": ["train.steps=10"],
    "blip": [],
    "blip-small": ["student.blip.layers=2", "student.blip.patch_grid=2", "student.blip.decoder_layers_trained=1"],
}
"""Each variant has code of its own in the forward pass or the collator."""


@pytest.fixture(scope="package")
def runs(tmp_path_factory, finished):
    """Trains each variant once, and gives the arguments of its run, by name."""
    arguments = {}
    for name, templates in VARIANTS.items():
        overrides = [template.format(student=finished.output) for template in templates]
        project = new_project(name.partition("-")[0], tmp_path_factory.mktemp(name))
        project("run", *overrides).ok()
        arguments[name] = project.arguments(*overrides)
    return arguments
