"""The weights file: safetensors whose metadata describes the model."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ssd_detector.atomic import write_atomically
from ssd_detector.errors import UserError
from ssd_detector.model.checkpoints import load_checkpoint, require_finite
from ssd_detector.model.network import SSD
from ssd_detector.model.provenance import Provenance
from ssd_detector.model.spec import ModelSpec

FORMAT_VERSION = 2
_KEY = "ssd_detector"  # a single entry, because safetensors writes several in no fixed order


def save_weights(model: SSD, path: str | Path) -> None:
    """Write the model atomically, with its architecture, priors, preprocessing, class names and provenance."""
    description = model.spec.to_dict() | {"provenance": model.provenance.to_dict()}
    write_tensors(Path(path).expanduser(), model.state_dict(), description)


def load_weights(source: str | Path) -> SSD:
    """Load our weights file, another project's SSD300 checkpoint, or ``"coco"``, on the CPU in eval mode."""
    path = Path(source).expanduser()
    if source == "coco" or not (path.is_file() and _is_ours(path)):
        return load_checkpoint(source).eval()
    state, description = read_tensors(path)
    if "spec" in description:
        raise UserError(f"{path} holds a run's state, not a model; use last.safetensors or best.safetensors")
    require_finite(state, path)
    try:
        provenance = Provenance.from_dict(description.pop("provenance", {}))
        model = restore(ModelSpec.from_dict(description), state)
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError, UserError) as error:
        reason = error if isinstance(error, UserError) else "its description does not fit its tensors"
        raise UserError(f"{path} does not hold the weights of a model: {reason}") from error
    model.provenance = provenance
    return model.eval()


def restore(spec: ModelSpec, state: Mapping[str, Tensor]) -> SSD:
    """Build a model with these weights, without drawing on the caller's random numbers."""
    # A description must not make us allocate far more than its file holds. A head has 3x3 kernels and 8+ channels.
    outputs = max(map(len, spec.priors.shapes)) * spec.columns
    if outputs * 72 > sum(tensor.numel() for name, tensor in state.items() if name.startswith("score_heads.")):
        raise ValueError("the score heads are too small for these classes and priors")
    with torch.random.fork_rng(devices=[]):
        model = SSD(spec)
    model.load_state_dict(state)
    return model


def check_version(version: object, path: Path) -> None:
    """Version 2 added fields to version 1, and their defaults describe what version 1 wrote."""
    if version not in (1, FORMAT_VERSION):
        raise UserError(
            f"{path} has format version {version}, and this release reads 1 to {FORMAT_VERSION}; upgrade ssd-ext"
        )


def write_tensors(path: Path, tensors: Mapping[str, Tensor], description: dict) -> None:
    """Write tensors and a JSON description atomically, under the format version."""
    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, save(packed, {_KEY: json.dumps({"format_version": FORMAT_VERSION, **description})}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict]:
    """Undo :func:`write_tensors`."""
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})[_KEY])
            version = description.pop("format_version")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
    except (SafetensorError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise UserError(f"{path} is truncated or damaged ({error})") from error
    check_version(version, path)
    return tensors, description


def _is_ours(path: Path) -> bool:
    """Look at the header's start alone, so that a truncated file is still recognised."""
    with path.open("rb") as file:
        return f'"__metadata__":{{"{_KEY}"'.encode() in file.read(64)
