"""Other people's state dicts: how they are read, and the SSD300s of torchvision, ssd.pytorch and bubbliiiing."""

import argparse
import contextlib
import io
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ssd_detector.errors import UserError
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import ModelSpec, Preprocessing, standard_spec

VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_FIRST_CONVOLUTIONS = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21)  # conv1_1 to conv4_3 among VGG's layers
_FIRST_CELL_PRIORS = 4


@dataclass(frozen=True)
class _Layout:
    """One way to name SSD300's parameters."""

    origins: tuple[str, ...]  # the code bases that use these names
    l2_scale: str
    convolutions: tuple[str, ...]  # conv1_1 to the last extra, in order
    score_heads: str
    offset_heads: str


_TORCHVISION = _Layout(
    ("torchvision",),
    "backbone.scale_weight",
    (
        *(f"backbone.features.{index}" for index in _FIRST_CONVOLUTIONS),
        *(f"backbone.extra.0.{index}" for index in ("1", "3", "5", "7.1", "7.3")),
        *(f"backbone.extra.{block}.{index}" for block in range(1, 5) for index in (0, 2)),
    ),
    "head.classification_head.module_list",
    "head.regression_head.module_list",
)
_SSD_PYTORCH = _Layout(
    ("ssd.pytorch", "bubbliiiing"),
    "L2Norm.weight",
    (
        *(f"vgg.{index}" for index in (*_FIRST_CONVOLUTIONS, 24, 26, 28, 31, 33)),
        *(f"extras.{index}" for index in range(8)),
    ),
    "conf",
    "loc",
)


def load_checkpoint(source: str | Path) -> SSD:
    """Load a foreign SSD300 state dict, with its own priors and preprocessing.

    State dicts hold no class names. COCO's and VOC's are recognised by their count; others become ``class_1``,
    ``class_2`` and so on.

    Args:
        source: ``"coco"``, which is downloaded, or a file. Where two code bases share the file's keys, a prefix says
            which one trained it, as in ``ssd.pytorch:FILE`` or ``bubbliiiing:FILE``.
    """
    origin, _, file = str(source).partition(":")
    if origin not in _TORCHVISION.origins + _SSD_PYTORCH.origins or not file:
        origin, file = "", str(source)
    layout, state = _find_ssd300(_download_coco() if source == "coco" else read_state_dict(file), file)
    described = f"{file} looks like {layout.origins[0]}'s SSD300, but"
    first_bias = f"{layout.score_heads}.0.bias"
    if first_bias not in state:
        raise UserError(f"{described} has no {first_bias}")
    if origin and origin not in layout.origins:
        raise UserError(f"{described} is given as {origin}'s")
    if not origin and len(layout.origins) > 1:
        raise UserError(
            f"{file} may come from amdegroot/ssd.pytorch or from bubbliiiing/ssd-pytorch, which have the same keys but "
            f"other priors and means; give it as ssd.pytorch:{file} or bubbliiiing:{file}"
        )
    model = SSD(_describe(origin or layout.origins[0], max(2, state[first_bias].numel() // _FIRST_CELL_PRIORS)))

    ours, names = model.state_dict(), _foreign_names(layout, model)
    for our_name, name in names.items():
        if name not in state:
            raise UserError(f"{described} has no {name}")
        if state[name].shape != ours[our_name].shape:
            raise UserError(f"{described} {name} has shape {list(state[name].shape)}, not {list(ours[our_name].shape)}")
    # Layers that we would skip, such as SSD512's or batch normalisation, would change the results.
    layer_groups = tuple({name.split(".")[0] + "." for name in names.values()})
    if extra := [name for name in state if name.startswith(layer_groups) and name not in names.values()]:
        raise UserError(f"{described} also has {extra[0]}, so it is another network")
    require_finite({name: state[name] for name in names.values()}, file)
    model.load_state_dict({our_name: state[name] for our_name, name in names.items()})
    return model


def read_state_dict(file: str | Path) -> dict[str, Tensor]:
    """The tensors in a safetensors or PyTorch file, on the CPU. No code in the file is run.

    Those one level down, as in a training checkpoint's ``{"model": ...}``, are named ``model.NAME``.
    """
    content = _load(Path(file).expanduser())
    found: dict[str, Any] = {}
    for name, value in content.items() if isinstance(content, Mapping) else ():
        inner = value.items() if isinstance(value, Mapping) else ()
        found |= {str(name): value} | {f"{name}.{key}": item for key, item in inner}
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


def require_finite(state: Mapping[str, Tensor], source: str | Path) -> None:
    """Refuse the weights of a run that diverged. They would find nothing, without any error."""
    for name, tensor in state.items():
        if not tensor.isfinite().all():
            raise UserError(f"{source} is damaged, or its training diverged: {name} holds NaN or infinity")


def _download_coco() -> dict[str, Tensor]:
    weights = _coco_weights()
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # torch.hub announces downloads among our results
            return weights.get_state_dict(progress=True, check_hash=True, weights_only=True)
    except Exception as error:  # from the connection, the checksum or the cached file
        cached = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
        if cached.exists():
            raise UserError(f"{cached} is damaged; delete it to download the COCO weights again") from error
        raise UserError(
            f"cannot download the COCO weights ({getattr(error, 'reason', error)}); "
            f"check the network, or fetch {weights.url} and give that file"
        ) from error


def _coco_weights() -> Any:
    from torchvision.models.detection import SSD300_VGG16_Weights  # takes a second, and is seldom needed

    return SSD300_VGG16_Weights.COCO_V1


def _load(path: Path) -> Any:
    if path.is_dir():
        raise UserError(f"{path} is not a weights file; name a file in it, such as {path / 'best.safetensors'}")
    if not path.is_file():
        raise UserError(f"{path}: no such weights file")
    with path.open("rb") as file:
        start = file.read(10)
    is_safetensors = start[7:] == b'\0{"'
    if not (is_safetensors or start.startswith((b"PK\x03\x04", b"\x80"))):  # a zip archive or a pickle
        raise UserError(f"{path} is empty" if not start else f"{path} is not a PyTorch checkpoint or safetensors file")
    try:
        if is_safetensors:
            return load_file(path)
        # torchvision's training script saves its command line beside the model.
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # Damage shows as nearly any exception.
        if "TorchScript" in str(error):
            raise UserError(f"{path} is a TorchScript archive; save model.state_dict() instead") from error
        if refused := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise UserError(
                f"{path} holds a pickled {refused[1]}, and loading that could run code; save model.state_dict() instead"
            ) from error
        raise UserError(f"{path} is truncated or damaged, or is not a checkpoint") from error


def _find_ssd300(state: dict[str, Tensor], file: str) -> tuple[_Layout, dict[str, Tensor]]:
    """The first SSD300 among the tensors, without any prefix such as ``module.``."""
    for name in state:
        for layout in (_TORCHVISION, _SSD_PYTORCH):
            if name.endswith(layout.l2_scale):
                prefix = name.removesuffix(layout.l2_scale)
                return layout, {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    found = f"its tensors begin with {next(iter(state))!r}" if state else "it holds no state dict"
    raise UserError(f"{file} is not a torchvision, ssd.pytorch or bubbliiiing SSD300 checkpoint: {found}")


def _describe(origin: str, columns: int) -> ModelSpec:
    names = [f"class_{label}" for label in range(1, columns)]
    is_voc = columns == len(VOC_CLASSES) + 1
    if origin == "torchvision":
        spec = standard_spec("ssd300", _coco_weights().meta["categories"][1:] if columns == 91 else names)
        priors = replace(spec.priors, clip="size")
        mean, antialias = (0.48235 * 255, 0.45882 * 255, 0.40784 * 255), False
    elif origin == "ssd.pytorch":  # It chooses its priors by the number of classes.
        spec = standard_spec("ssd300", VOC_CLASSES if is_voc else names, prior_sizes="voc" if is_voc else "standard")
        priors = replace(spec.priors, clip="centre_and_size")
        mean, antialias = (123, 117, 104), False
    else:  # bubbliiiing subtracts Caffe's BGR mean from RGB pixels, and resizes with Pillow.
        spec = standard_spec("ssd300", VOC_CLASSES if is_voc else names, prior_sizes="voc")
        priors = replace(spec.priors, steps=None, clip="corners")
        mean, antialias = (104, 117, 123), True
    return replace(spec, priors=priors, preprocessing=Preprocessing(mean, (1, 1, 1), antialias))


def _foreign_names(layout: _Layout, model: SSD) -> dict[str, str]:
    """The checkpoint's name for each of our parameters."""
    ours = [name for name, layer in model.stages.named_modules(prefix="stages") if isinstance(layer, torch.nn.Conv2d)]
    layers = dict(zip(ours, layout.convolutions, strict=True))
    for level in range(len(model.score_heads)):
        layers[f"score_heads.{level}"] = f"{layout.score_heads}.{level}"
        layers[f"offset_heads.{level}"] = f"{layout.offset_heads}.{level}"
    names = {f"{our}.{part}": f"{their}.{part}" for our, their in layers.items() for part in ("weight", "bias")}
    return {"l2_norm.scale": layout.l2_scale, **names}
