"""Loads the model that finds a photograph's regions."""

import re
from typing import Any

import transformers
from safetensors.torch import load_file

from dkd.config.recipe import SEEDED
from dkd.images.blip import load_blip
from dkd.images.model_names import SEEDED_BLIP
from dkd.sdk.models import hub
from dkd.sdk.models.initialization import fixed_seed
from dkd.sdk.models.loading import explain_load_errors, load_config, load_model
from dkd.standalone.extractors import Detector, Extractor, Grid, Patches

_ROLE = "a ResNet, a DETR or a BLIP"


def load_extractor(name: str) -> Extractor:
    """Loads the extractor for a model's hub name or folder. The two `SEEDED` names give tiny random models."""
    if name == SEEDED:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4)
        with fixed_seed(0):
            return Grid(transformers.ResNetModel(config).eval())
    if name == SEEDED_BLIP:
        return Patches(load_blip(name).vision_model)

    config = load_config(name, role=_ROLE)
    with explain_load_errors(name, _ROLE):
        if config.model_type == "resnet":
            return Grid(load_model(transformers.ResNetModel, name, config=config, role=_ROLE))
        if config.model_type == "detr":
            return Detector(_load_detr(name, config))
        if config.model_type == "blip":
            return Patches(load_blip(name).vision_model)
        if config.model_type == "blip_vision_model":
            return Patches(load_model(transformers.BlipVisionModel, name, config=config, role=_ROLE))
        raise ValueError(f"it is a {config.model_type}")


def _load_detr(name: str, config: Any) -> Any:
    """Loads a DETR without timm.

    The public checkpoint keeps its ResNet-50 under timm's names. transformers has the same network, under other names.
    """
    backbone = config.backbone_config
    if backbone.model_type == "resnet":
        return load_model(transformers.DetrForObjectDetection, name, config=config, role=_ROLE)
    if getattr(backbone, "backbone", None) != "resnet50" or config.dilation:
        raise ValueError("its backbone is not a plain ResNet-50")

    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    timm_weights = load_file(hub.locate(name, tokenizer=False) / "model.safetensors")
    weights = {_rename(key): weight for key, weight in timm_weights.items() if not key.endswith("num_batches_tracked")}
    return load_model(transformers.DetrForObjectDetection, name, config=config, state_dict=weights, role=_ROLE)


def _rename(name: str) -> str:
    """Turns timm's name for a weight of the ResNet into transformers' name for that weight."""
    # The stem's `conv1` and `bn1` are renamed first, so that the rule for a block's layers does not match them.
    name = re.sub(r"(?<=conv_encoder\.model\.)(conv|bn)1", r"embedder.embedder.\1", name)
    # timm counts stages and a block's layers from 1, and transformers counts them from 0.
    name = re.sub(r"\blayer(\d)\.", lambda stage: f"encoder.stages.{int(stage[1]) - 1}.layers.", name)
    name = re.sub(r"\b(conv|bn)(\d)\b", lambda layer: f"layer.{int(layer[2]) - 1}.{layer[1]}", name)
    name = name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    return name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")
