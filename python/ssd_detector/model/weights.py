"""The weights file: safetensors whose metadata describes the model."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ssd_detector.atomic import write_atomically
from ssd_detector.errors import UserError
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import ModelSpec

FORMAT_VERSION = 1
_KEY = "ssd_detector"  # a single entry, because safetensors writes several in no fixed order


def save_weights(model: SSD, path: str | Path) -> None:
    """Write the model atomically, with its architecture, priors, preprocessing and class names."""
    write_tensors(Path(path), model.state_dict(), model.spec.to_dict())


def load_weights(source: str | Path) -> SSD:
    """Load our weights file, a torchvision or ssd.pytorch SSD300 state dict, or ``"coco"``, on the CPU in eval mode."""
    path = Path(source).expanduser()
    if source != "coco" and not path.is_file():
        hint = f"; name a file in it, such as {path / 'best.safetensors'}" if path.is_dir() else ""
        raise UserError(f"{path} is not a weights file{hint}" if hint else f"{path}: no such weights file")
    if source == "coco" or not _is_ours(path):
        from ssd_detector.model.checkpoints import load_checkpoint

        return load_checkpoint(source if source == "coco" else path).eval()
    state, description = read_tensors(path)
    try:
        model = SSD(ModelSpec.from_dict(description))
        model.load_state_dict(state)
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"{path} does not hold the weights of a model; use last.safetensors or best.safetensors"
        ) from error
    return model.eval()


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
    except (SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"{path} is truncated or damaged ({error})") from error
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade ssd-ext"
        )
    return tensors, description


def _is_ours(path: Path) -> bool:
    """Look at the header's start alone, so that a truncated file is still recognised."""
    with path.open("rb") as file:
        return f'"__metadata__":{{"{_KEY}"'.encode() in file.read(64)
