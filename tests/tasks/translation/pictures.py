"""The retrieval smoke recipe in a folder of its own, and the image files that the shipped recipes name."""

import torch
from PIL import Image

from dkd.cache.joined import JoinedReader, check_cache
from dkd.cache.versions import with_fitting_cache_folder
from dkd.codemix import tagger
from tests.conftest import Project, downloaded


class Pictures(Project):
    """Runs the smoke recipe with each way of retrieving."""

    recipe = "translation/retrieval-smoke"

    def of(self, way):
        """Returns the overrides for one `way` of retrieving, which is a value of `student.retrieval`."""
        overrides = [f"student.retrieval={way}", f"output={self.root / way}"]
        if way == "phrase":
            tagger_folder = downloaded(tagger.locate, tagger.DEFAULT_MODEL)
            overrides.append(f"bank.tagger={tagger_folder}")
        return overrides

    def run(self, way):
        """Returns the folder of that way's run, which is trained when it is first asked for."""
        if not (self.root / way).exists():
            self("run", *self.of(way)).ok()
        return self.root / way

    def training(self, *overrides):
        """Returns an untrained student, and all the cached training samples."""
        task = with_fitting_cache_folder(self.task(*overrides))
        columns = check_cache(task)
        fields = task.student_spec.training_fields(columns.stored_fields("train"))
        reader = JoinedReader(columns, "train", fields)

        torch.manual_seed(0)
        student = task.student_spec.build(columns.assets).eval()
        samples = reader.read(range(len(reader)))
        return student, samples


def write_bank(project, task):
    """Writes the files that a shipped recipe names, for nine sentences a split. Returns overrides that shrink it."""
    bank = task.recipe.bank
    splits = ["train", *task.data_spec.splits.evaluated]
    for folder in (bank.images, "image_splits"):
        (project.data / folder).mkdir()
    for split in splits:
        names = [f"{split}-{index}.jpg" for index in range(9)]
        for index, name in enumerate(names):
            Image.new("RGB", (8, 8), (25 * index, 0, 0)).save(project.data / bank.images / name)
        project.write(bank.own_images.format(split=split), names)
        project.write(bank.given.format(split=split), ["train-0.jpg\ttrain-1.jpg"] * 9)
    project.write("captions.json", ['[{"image": "train-0", "caption": "A dog runs."}]'])
    if task.recipe.student.retrieval == "phrase":
        downloaded(tagger.locate, tagger.DEFAULT_MODEL)  # This skips the test if the model is not on this machine.
    return ["bank.extractor=seeded", "bank.phrase_encoder=null", "bank.filter_steps=1"]
