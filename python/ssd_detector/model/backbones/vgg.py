"""VGG-16 as SSD uses it, with fc6 and fc7 turned into convolutions."""

from collections import OrderedDict
from collections.abc import Mapping

from torch import Tensor, nn

from ssd_detector.model.layers import SmallMapConv, Stages, extra_stage
from ssd_detector.model.spec import ModelSpec

_BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # channels and convolutions
_CLASSIFIER_INDICES = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)  # of `features`, in timm and torchvision


def build(spec: ModelSpec) -> Stages:
    """One stage per source map: conv4_3, fc7, then the extras. Without atrous layers, conv5_3 comes before fc7."""
    stages: list[OrderedDict[str, nn.Module]] = [OrderedDict(), OrderedDict()]

    def add(name: str, conv: nn.Conv2d) -> None:
        nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
        stages[-1 if name.startswith(("conv5", "fc")) else 0].update({name: conv, f"{name}_relu": nn.ReLU(True)})

    inputs = 3
    for block, (channels, depth) in enumerate(_BLOCKS, 1):
        if block > 1:
            stages[block == 5][f"pool{block - 1}"] = nn.MaxPool2d(2, ceil_mode=block == 4)
        for index in range(1, depth + 1):
            add(f"conv{block}_{index}", nn.Conv2d(inputs, channels, 3, padding=1))
            inputs = channels
    if spec.atrous:
        stages[-1]["pool5"] = nn.MaxPool2d(3, stride=1, padding=1)
        add("fc6", nn.Conv2d(512, 1024, 3, padding=6, dilation=6))
        add("fc7", nn.Conv2d(1024, 1024, 1))
        extras = [extra_stage(1024, 512), extra_stage(512, 256)]
    else:
        stages.append(OrderedDict(pool5=nn.MaxPool2d(2, ceil_mode=True)))
        add("fc6", SmallMapConv(512, 4096, 7, padding=3))
        add("fc7", nn.Conv2d(4096, 4096, 1))
        extras = [extra_stage(4096, 256)]
    if spec.architecture == "ssd300":
        extras += [extra_stage(256, 256, stride=1, padding=0) for _ in range(2)]
    else:
        extras += [extra_stage(256, 256), extra_stage(256, 256), extra_stage(256, 256, kernel=4, stride=1)]
    return Stages([*(nn.Sequential(stage) for stage in stages), *extras], spec.sources)


def load_classifier(stages: nn.ModuleList, state: Mapping[str, Tensor]) -> None:
    """Copy in an ImageNet VGG-16 that timm or torchvision saved."""
    layers = {name: layer for stage in stages for name, layer in stage.named_children()}
    convolutions = [layer for name, layer in layers.items() if name.startswith("conv") and isinstance(layer, nn.Conv2d)]
    for layer, index in zip(convolutions, _CLASSIFIER_INDICES, strict=False):
        layer.load_state_dict({key: state[f"features.{index}.{key}"] for key in ("weight", "bias")})
    if "fc6" not in layers:
        return
    fc6, fc7 = (
        ("classifier.0", "classifier.3") if "classifier.0.bias" in state else ("pre_logits.fc1", "pre_logits.fc2")
    )
    every, taps = (4, 3) if layers["fc6"].out_channels == 1024 else (1, 1)
    for name, key, weight in (
        ("fc6", fc6, state[f"{fc6}.weight"].view(4096, 512, 7, 7)[::every, :, ::taps, ::taps]),
        ("fc7", fc7, state[f"{fc7}.weight"].view(4096, 4096, 1, 1)[::every, ::every]),
    ):
        if weight.nan_to_num().any():  # IMAGENET1K_FEATURES has no values for these layers
            layers[name].load_state_dict({"weight": weight, "bias": state[f"{key}.bias"][::every]})
