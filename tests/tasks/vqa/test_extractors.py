"""A DETR as the model that finds a photograph's regions."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from dkd.errors import UserError
from dkd.images.extractors import load_extractor
from dkd.sdk.models import hub
from tests.conftest import dkd

PUBLIC = "facebook/detr-resnet-50"
# These are the bins of the two colours in a region's histogram.
RED = 3 * 16
BLUE = 3


def flag():
    """Returns a picture whose left half is red, and whose right half is blue."""
    image = Image.new("RGB", (300, 200), "red")
    image.paste("blue", (150, 0, 300, 200))
    return image


@pytest.fixture
def tiny(tmp_path):
    """Saves a tiny random DETR, and returns its folder."""
    backbone_config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1, 1, 1, 1], out_features=["stage4"]
    )
    config = transformers.DetrConfig(
        backbone_config=backbone_config,
        encoder_layers=1,
        encoder_ffn_dim=16,
        decoder_layers=1,
        decoder_ffn_dim=16,
        d_model=32,
        num_queries=40,
        num_labels=3,
    )
    transformers.DetrForObjectDetection(config).save_pretrained(tmp_path / "detr")
    return tmp_path / "detr"


def test_a_detectors_regions_are_its_surest_objects_with_their_classes_and_colours(tiny):
    def plant_three_objects(module, inputs, outputs):
        outputs.logits[:] = torch.tensor([0.05, 0.05, 0.05, 0.85]).log()
        outputs.pred_boxes[:] = 0
        outputs.logits[0, [7, 30, 2]] = torch.tensor([[8, 1, 0, 1], [0, 0, 6, 4], [0, 3, 0, 7]]).log()
        outputs.pred_boxes[0, [7, 30, 2]] = torch.tensor([[0.2, 0.5, 0.2, 0.5], [0.9, 0.5, 0.4, 2], [0.5, 0.5, 1, 1]])

    detector = load_extractor(str(tiny))
    detector.model.register_forward_hook(plant_three_objects)
    (regions,) = detector([flag()])
    assert (regions.features.shape, regions.width, regions.height) == (detector.shape, 300, 200) == ((36, 68), 300, 200)
    assert regions.boxes[:3] == pytest.approx(np.array([[0.1, 0.25, 0.3, 0.75], [0.7, 0, 1, 1], [0, 0, 1, 1]]))
    classes, colours = np.split((regions.features / 8) ** 2, [4], axis=1)
    assert classes[:3] == pytest.approx(np.array([[0.8, 0.1, 0, 0.1], [0, 0, 0.6, 0.4], [0, 0.3, 0, 0.7]]))
    assert colours[:4, [RED, BLUE]] == pytest.approx(np.array([[1, 0], [0, 1], [0.5, 0.5], [1, 0]]), abs=0.01)


def test_a_student_of_a_detectors_regions_answers_from_a_photograph_alone(fresh, tiny):
    fresh("run", f"data.extractor={tiny}", "train.steps=1").ok()
    dkd("data", "features", fresh.data / "images", "--out=features", f"--extractor={tiny}", "--ranks=1").ok()
    tiny.rename(tiny.with_name("gone"))
    photograph, stored = (
        dkd("answer", fresh.output, *image, "Where is it?", "--json").json["answers"][0]
        for image in ([fresh.data / "images/3.png"], ["3", "--regions=features"])
    )
    assert stored == photograph | {"probability": pytest.approx(photograph["probability"], abs=1e-3)}


def test_the_public_detector_loads_without_timm_and_is_the_same_once_saved(tmp_path):
    try:
        detector = load_extractor(PUBLIC)
    except hub.NotDownloaded:
        pytest.skip(f"`dkd fetch vqa/smoke data.extractor={PUBLIC}` gets it")
    detector.model.save_pretrained(tmp_path)
    (first,) = detector([flag()])
    (again,) = load_extractor(str(tmp_path))([flag()])
    assert first.features.shape == (36, 156)
    assert np.array_equal(first.features, again.features)


def test_any_other_model_is_refused(tmp_path):
    transformers.BertModel(transformers.BertConfig(hidden_size=12, num_hidden_layers=1)).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"as a ResNet, a DETR or a BLIP \(it is a bert"):
        load_extractor(str(tmp_path))
