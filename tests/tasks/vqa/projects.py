"""The VQA smoke recipe in a folder of its own, and generated files in the layouts that people have."""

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
PLAIN = ["loss.cls=0", "loss.object=0", "loss.pred=0", "student.start=base"]


class VqaProject(Project):
    recipe = "vqa/smoke"

    def rows(self, name):
        return [json.loads(line) for line in self.lines(name)]

    def write_rows(self, name, rows):
        self.write(name, map(json.dumps, rows))

    def records(self, split, *overrides):
        """Every part's record and arrays, joined."""
        parts = check_cache(self.task(*overrides))
        reader = JoinedReader(parts, split, parts.stored(split))
        return reader.records(range(len(reader)))

    def student(self, *overrides):
        task = self.task(*overrides)
        torch.manual_seed(1)
        return task.student_spec.build(check_cache(task).assets)

    def with_tsv(self):
        self.write("regions.tsv", (tsv_row(image) for image in range(1, 33)))
        return "data.regions=regions.tsv"

    def with_stock_teacher(self):
        """A folder that stock `save_pretrained` wrote, to be used as it is."""
        torch.manual_seed(5)
        shape = {"hidden_size": 24, "num_attention_heads": 3, "intermediate_size": 30, "initializer_range": 0.3}
        layers = {"l_layers": 2, "r_layers": 2, "x_layers": 3}
        config = LxmertConfig(vocab_size=len(WORDS), visual_feat_dim=8, num_qa_labels=len(ANSWERS), **shape, **layers)
        LxmertForQuestionAnswering(config).save_pretrained(self.root / "stock")
        BertTokenizer({word: number for number, word in enumerate(WORDS)}).save_pretrained(self.root / "stock")
        self.write("answers.txt", ANSWERS)
        return [f"teacher.model={self.root / 'stock'}", "data.answers=answers.txt", UNCHECKED, self.with_tsv()]


class BlipProject(VqaProject):
    recipe = "vqa/smoke-blip"


def regions_of(image, regions=5, size=8):
    """Features, and boxes in the pixels of a 640 × 480 image."""
    random = np.random.RandomState(image)
    corners = np.sort(random.uniform(0, 1, (regions, 2, 2)), axis=1).reshape(regions, 4) * [640, 480, 640, 480]
    return random.uniform(0, 3, (regions, size)).astype(np.float32), corners.astype(np.float32)


def tsv_row(image, columns=6, **shape):
    features, boxes = regions_of(image, **shape)
    arrays = [str(len(boxes)), *(base64.b64encode(array.tobytes()).decode() for array in (boxes, features))]
    if columns == 6:
        return "\t".join([str(image), "640", "480", *arrays])
    return "\t".join([f"COCO_train2014_{image:012d}", "480", "640", *["AAAA"] * 4, *arrays])
