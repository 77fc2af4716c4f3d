"""Start a network's backbone from an ImageNet classifier."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ssd_detector.errors import UserError
from ssd_detector.model import mobilenet, vgg
from ssd_detector.model.network import SSD


def load_backbone(model: SSD, source: str) -> None:
    """Load ``"imagenet"`` (timm's weights, from the hub) or a classifier that timm or torchvision saved."""
    family, name = (vgg, "vgg16.tv_in1k") if model.spec.is_vgg else (mobilenet, "mobilenetv2_100.ra_in1k")
    path = _download(f"timm/{name}") if source == "imagenet" else Path(source).expanduser()
    if not path.is_file():
        raise UserError(f"--backbone takes 'imagenet', 'random' or a file, and {path} is not a file")
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        state = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
        family.load_classifier(model.stages, state)
    except (SafetensorError, pickle.UnpicklingError, EOFError, LookupError, TypeError, RuntimeError, OSError) as error:
        kind = name.partition(".")[0]
        raise UserError(f"{path} is not a whole {kind} classifier as timm or torchvision saves it") from error


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, "model.safetensors")
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub raises its HTTP library's errors, which differ between its releases
        raise UserError(
            f"cannot download {repository} from huggingface.co ({type(error).__name__}); "
            "pass a local copy as --backbone FILE, or train from scratch with --backbone random"
        ) from error
