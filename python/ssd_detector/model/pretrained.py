"""Start a network's backbone from an ImageNet classifier."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ssd_detector.errors import UserError
from ssd_detector.model.backbones import PYRAMID_BACKBONE
from ssd_detector.model.checkpoints import read_state_dict, require_finite
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import ModelSpec, Preprocessing

_CAFFE_PREPROCESSING = Preprocessing(mean=(123.0, 117.0, 104.0), std=(1.0, 1.0, 1.0))
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_OFFLINE_REMEDY = "pass a local copy as --backbone-weights FILE, or train from scratch with --backbone-weights random"


def parse_backbone(backbone: str, weights: str | None, *, for_pyramid: bool) -> tuple[str | None, str]:
    """Give the timm model that ``--backbone`` names, if any, and ``"imagenet"``, ``"random"`` or a file of weights."""
    path = Path(backbone).expanduser()
    if backbone == "imagenet":
        return PYRAMID_BACKBONE if for_pyramid else None, weights or "imagenet"
    if backbone == "mobilenetv2":
        return None, weights or "imagenet"
    if backbone != "random" and not path.exists() and path.name == backbone and path.suffix not in _SUFFIXES:
        return backbone, weights or "imagenet"
    if weights is not None:
        raise UserError(f"--backbone-weights goes with a model's name, but --backbone is {backbone}")
    if backbone == "random":
        return None, "random"
    file = path / "model.safetensors" if path.is_dir() else path
    return _timm_model_beside(file), str(file)


def pretrained_model(spec: ModelSpec, source: str, pixel_scale: str | None = None) -> SSD:
    """Build a model whose backbone is ``"random"``, ``"imagenet"``, or a classifier that timm or torchvision saved."""
    if source == "random":
        return SSD(spec)
    backbone = spec.backbone
    name = backbone.weights or spec.timm_model
    if source == "imagenet":
        model = SSD(spec)
        try:
            state = read_state_dict(_download(backbone.weights, backbone.revision)) if backbone.weights else None
            backbone.module.load_classifier(model.stages, state)
        except Exception as error:  # the hub raises its HTTP library's errors, which differ between its releases
            raise UserError(f"cannot download {name} ({type(error).__name__}); {_OFFLINE_REMEDY}") from error
        return model

    path = Path(source).expanduser()
    state = read_state_dict(path)
    if _takes_bytes(state, path, pixel_scale):
        spec = replace(spec, preprocessing=_CAFFE_PREPROCESSING)
    model = SSD(spec)
    try:
        backbone.module.load_classifier(model.stages, state)
    except (LookupError, TypeError, RuntimeError) as error:
        raise UserError(
            f"{path} is not a whole classifier like {name}; "
            "for another timm model, pass --backbone NAME --backbone-weights FILE"
        ) from error
    require_finite(model.state_dict(), path)
    return model


def _takes_bytes(state: Mapping[str, Tensor], path: Path, pixel_scale: str | None) -> bool:
    """torchvision publishes two VGG-16 files with the same keys, for inputs whose scales differ 58-fold."""
    if pixel_scale is not None:
        return pixel_scale == "0-255"
    if not state.keys() >= {"features.28.weight", "classifier.0.weight"} or path.name == "vgg16-397923af.pth":
        return False
    if path.name != "vgg16_features-amdegroot-88682ab5.pth":
        raise UserError(
            f"{path} can be torchvision's VGG-16 IMAGENET1K_V1 (pass --pixel-scale normalised) "
            "or its IMAGENET1K_FEATURES (pass --pixel-scale 0-255)"
        )
    return True


def _timm_model_beside(file: Path) -> str | None:
    """The model that timm's ``config.json`` names, in a folder saved by timm or downloaded from the hub."""
    if file.name not in ("model.safetensors", "pytorch_model.bin"):
        return None
    try:
        config = json.loads(file.with_name("config.json").read_bytes())
        name, tag = config["architecture"], config["pretrained_cfg"].get("tag")
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None
    return f"{name}.{tag}" if tag else name


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import

    return Path(hf_hub_download(repository, "model.safetensors", revision=revision))
