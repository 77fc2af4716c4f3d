"""Any timm model that gives feature maps, as the backbone of a pyramid."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import timm
import torch
from torch import Tensor, nn

from ssd_detector.errors import UserError
from ssd_detector.model.layers import Conv
from ssd_detector.model.spec import ModelSpec, Preprocessing

_STRIDES = (8, 16, 32)


class TimmFeatures(nn.Module):
    """Gives the three maps whose strides are nearest to 8, 16 and 32. A plain transformer's are all at one stride."""

    def __init__(self, name: str, input_size: tuple[int, int]) -> None:
        super().__init__()
        self.name, self.input_size = name, input_size
        self.model = _create(name, input_size)
        self.strides = self.model.feature_info.reduction()
        self.channels = self.model.feature_info.channels()
        deepest_first = range(len(self.strides))[::-1]
        self.chosen = [min(deepest_first, key=lambda i: abs(math.log(self.strides[i] / s))) for s in _STRIDES]
        for layer in self.model.modules():
            if type(layer) is nn.Conv2d and layer.padding_mode == "zeros":
                layer.__class__ = Conv

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.model(images)
        if getattr(self.model, "output_fmt", "NCHW") == "NHWC":
            maps = [features.permute(0, 3, 1, 2) for features in maps]
        return [maps[index] for index in self.chosen]

    def layers_until(self, halvings: int) -> Iterator[nn.Module]:
        """The layers that the maps finer than this many halvings depend on, whatever the model calls them.

        Large depthwise kernels are among them at any depth: on a CPU their gradients take a third of a step.
        """
        for layer in self.model.modules() if halvings else ():
            if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1 and max(layer.kernel_size) > 3:
                yield layer
        finer = [index for index, stride in enumerate(self.strides) if stride < 2**halvings]
        if not finer:
            return
        weights = list(self.model.requires_grad_().eval().parameters())
        features = self.model(weights[0].new_zeros(1, 3, *self.input_size))[finer[-1]]
        gradients = torch.autograd.grad(features.sum(), weights, allow_unused=True)
        used = {weight for weight, gradient in zip(weights, gradients, strict=True) if gradient is not None}
        yield from (layer for layer in self.model.modules() if (own := set(layer.parameters())) and own <= used)


def build(spec: ModelSpec) -> TimmFeatures:
    assert spec.timm_model is not None
    return TimmFeatures(spec.timm_model, spec.input_size)


def load_classifier(network: TimmFeatures, state: Mapping[str, Tensor] | None) -> None:
    """Copy in a classifier's weights, or for ``None`` those that timm downloads. timm renames and resamples them."""
    options: dict[str, Any] = {"pretrained": True}
    if state is not None:
        options["pretrained_cfg_overlay"] = {"state_dict": dict(state)}
        # timm would leave the layers that a file lacks at their random values.
        if missing := timm.create_model(network.name, num_classes=0).load_state_dict(state, strict=False).missing_keys:
            raise KeyError(missing[0])
    network.model.load_state_dict(_create(network.name, network.input_size, **options).state_dict())


def preprocessing(name: str) -> Preprocessing:
    """The normalisation that the model's published weights expect."""
    config = _config(name)
    return Preprocessing(tuple(255 * part for part in config.mean), tuple(255 * part for part in config.std))


def has_fixed_size(name: str) -> bool:
    """Whether the model takes only the size that it was built for, as most transformers do."""
    return bool(_config(name).fixed_input_size)


def _config(name: str) -> Any:
    # Only registered names: timm would follow a prefix such as "hf-hub:", and a weights file supplies the name.
    if not timm.is_model(name):
        close = ", ".join(timm.list_models(f"{name.partition('_')[0].partition('.')[0]}*")[:6])
        raise UserError(f"{name!r} is neither a file nor a model of timm" + (f", which has {close}" if close else ""))
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise UserError(f"timm has no such weights: {error}") from error


def _create(name: str, input_size: tuple[int, int], **options: Any) -> Any:
    if has_fixed_size(name):
        options["img_size"] = input_size
    return timm.create_model(name, features_only=True, **options)
