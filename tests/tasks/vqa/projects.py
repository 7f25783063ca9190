"""The VQA smoke recipes in a folder of their own, and generated files in the layouts that people have."""

import base64
import json

import numpy as np
import torch
from transformers import BertTokenizer, LxmertConfig, LxmertForQuestionAnswering

from dkd.cache.joined import JoinedReader, check_cache
from tests.conftest import Project

ANSWERS = ["no", "yes", "red", "green", "blue", "yellow", "circle", "square", "left", "right", "maybe"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "?", "what", "colour", "is", "the", "it", "where", *ANSWERS]
UNCHECKED = "teacher.check_accuracy=false"
"""This override lets a teacher with random weights teach without being fine-tuned."""
PLAIN = ["loss.cls=0", "loss.object=0", "loss.pred=0", "student.start=base"]
"""These overrides train a student on the gold answers alone, with no teacher."""

_NUM_SAMPLE_IMAGES = 32
_IMAGE_WIDTH = 640
_IMAGE_HEIGHT = 480


class VqaProject(Project):
    """Runs `vqa/smoke` in a folder of its own."""

    recipe = "vqa/smoke"

    def rows(self, name):
        """Returns the rows of a JSON Lines file of the corpus."""
        return [json.loads(line) for line in self.lines(name)]

    def write_rows(self, name, rows):
        """Writes a JSON Lines file into the corpus."""
        self.write(name, map(json.dumps, rows))

    def records(self, split, *overrides):
        """Returns each image's record, with the keys and the arrays of every column."""
        cache = check_cache(self.task(*overrides))
        reader = JoinedReader(cache, split, cache.stored_fields(split))
        return reader.records(range(len(reader)))

    def student(self, *overrides):
        """Builds an untrained student from the cache's assets, with the same weights every time."""
        task = self.task(*overrides)
        torch.manual_seed(1)
        return task.student_spec.build(check_cache(task).assets)

    def with_tsv(self):
        """Writes bottom-up features for the sample's images, and returns the override that uses them."""
        self.write("regions.tsv", (tsv_row(image) for image in range(1, _NUM_SAMPLE_IMAGES + 1)))
        return "data.regions=regions.tsv"

    def with_stock_teacher(self):
        """Saves a tiny LXMERT with stock `save_pretrained`, and returns the overrides that make it the teacher."""
        torch.manual_seed(5)
        config = LxmertConfig(
            vocab_size=len(WORDS),
            visual_feat_dim=8,
            num_qa_labels=len(ANSWERS),
            hidden_size=24,
            num_attention_heads=3,
            intermediate_size=30,
            initializer_range=0.3,
            l_layers=2,
            r_layers=2,
            x_layers=3,
        )
        folder = self.root / "stock"
        LxmertForQuestionAnswering(config).save_pretrained(folder)
        BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)

        self.write("answers.txt", ANSWERS)
        return [f"teacher.model={folder}", "data.answers=answers.txt", UNCHECKED, self.with_tsv()]


class BlipProject(VqaProject):
    """Runs `vqa/smoke-blip` in a folder of its own."""

    recipe = "vqa/smoke-blip"


def regions_of(image, regions=5, size=8):
    """Returns an image's random features (regions × size), and its boxes (regions × 4) in pixels."""
    random = np.random.RandomState(image)
    corners = np.sort(random.uniform(0, 1, (regions, 2, 2)), axis=1)  # regions × (top left, bottom right) × (x, y)
    boxes = (corners * [_IMAGE_WIDTH, _IMAGE_HEIGHT]).reshape(regions, 4)
    features = random.uniform(0, 3, (regions, size))
    return features.astype(np.float32), boxes.astype(np.float32)


def tsv_row(image, columns=6, **shape):
    """Returns the image's line of a bottom-up TSV file, in the original 6 columns or in LXMERT's 10."""
    features, boxes = regions_of(image, **shape)
    if columns == 6:
        cells = [str(image), str(_IMAGE_WIDTH), str(_IMAGE_HEIGHT)]
    else:
        unused_labels = ["AAAA"] * 4
        cells = [f"COCO_train2014_{image:012d}", str(_IMAGE_HEIGHT), str(_IMAGE_WIDTH), *unused_labels]

    cells.append(str(len(boxes)))
    cells += [base64.b64encode(array.tobytes()).decode() for array in (boxes, features)]
    return "\t".join(cells)
