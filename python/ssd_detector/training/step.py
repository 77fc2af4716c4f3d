"""One training step, and the optimiser state behind it."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ssd_detector.hardware import autocast, choose_dtype
from ssd_detector.model.network import SSD
from ssd_detector.training.batches import Batch
from ssd_detector.training.distributed import ProcessGroup
from ssd_detector.training.losses import detection_losses
from ssd_detector.training.muon import muon_step
from ssd_detector.training.settings import Hyperparameters

_MAX_GRADIENT_NORM = 10.0  # a batch with few positives, or none, divides its loss by very little
_MAX_WARM_UP_STEPS = 500
_POSITIONAL_SHARE = 0.1  # of a run, in which a pyramid's predictions are too poor to choose its cells by


class Trainer:
    """A model with its optimiser."""

    def __init__(
        self, model: SSD, settings: Hyperparameters, total_steps: int, device: torch.device, group: ProcessGroup
    ) -> None:
        self.settings, self.total_steps, self.device, self.group = settings, total_steps, device, group
        self.dtype = choose_dtype(settings.precision, device)
        self.model = model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        model.freeze(settings.freeze)
        size = settings.crop_size or model.spec.input_size
        self.priors = model.priors_at(size[0], size[-1])
        self.network: nn.Module = model
        if group.size > 1:  # a timm model can hold layers that none of its maps uses
            idle_layers = model.spec.timm_model is not None
            self.network = nn.parallel.DistributedDataParallel(model, find_unused_parameters=idle_layers)
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        kernels = [name for name, weight in self.parameters.items() if name.startswith("pyramid.") and weight.ndim > 1]
        self.muon_names = kernels if settings.optimizer == "muon" else []
        self.optimizer = self._build_optimizer()
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        spec, settings = self.model.spec, self.settings
        backbone_share = spec.backbone.rate_share if spec.is_pyramid and settings.is_pretrained else 1.0
        weights = defaultdict(list)
        for name, weight in self.parameters.items():
            # AdamW keeps the momentum of Muon's kernels too, and skips it when float16 overflows, but does not step.
            share = 0.0 if name in self.muon_names else backbone_share if name.startswith("stages.") else 1.0
            weights[share, settings.weight_decay if weight.ndim > 1 else 0.0].append(weight)
        groups = [{"params": own, "share": share, "weight_decay": decay} for (share, decay), own in weights.items()]
        if settings.optimizer != "sgd":
            return torch.optim.AdamW(groups, fused=True)
        optimizer = torch.optim.SGD(groups, momentum=0.9, fused=True)
        for weight in self.parameters.values():  # fused SGD leaves these uninitialised if the scaler skips step 0
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return optimizer

    def step(self, batch: Batch, index: int) -> Tensor:
        """Learn from one batch. Nothing here waits for a GPU.

        Returns:
            ``[2]``, this process's share of the batch's classification and localisation losses.
        """
        settings = self.settings
        with autocast(self.device, self.dtype):
            logits, offsets = self.network(batch.images)
        classification, localization, positives = detection_losses(
            self.model,
            logits,
            offsets,
            batch.boxes,
            batch.labels,
            batch.crowds if batch.crowds.shape[1] else None,
            priors=self.priors,
            by_position=index < _POSITIONAL_SHARE * self.total_steps,
            negative_ratio=settings.negative_ratio,
            min_negatives=settings.min_negatives,
        )
        losses = torch.stack([classification, localization])
        if self.group.size > 1:  # divide by the positives of all processes, not by this one's
            losses = losses * (positives.clamp(min=1) / self.group.sum(positives).clamp(min=1))
        loss = losses[0] + settings.localization_weight * losses[1]

        self.scaler.scale(loss * self.group.size).backward()  # DDP averages gradients, and shares must add up
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.parameters.values(), _MAX_GRADIENT_NORM, foreach=self.device.type != "mps")
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate(index) * group["share"]
        self.scaler.step(self.optimizer)
        for weight in (self.parameters[name] for name in self.muon_names):
            muon_step(weight, self.optimizer.state[weight]["exp_avg"], self.rate(index), settings.weight_decay)
        self.scaler.update()
        self.optimizer.zero_grad()
        return losses.detach()

    def rate(self, index: int) -> float:
        """The learning rate of a step: a linear warm-up, then the drops or a cosine."""
        done, drops = index / self.total_steps, self.settings.rate_drops
        warm_up = min((index + 1) / min(self.total_steps / 20, _MAX_WARM_UP_STEPS), 1)
        decay = 0.1 ** sum(done >= drop for drop in drops) if drops else (1 + math.cos(math.pi * done)) / 2
        return self.settings.learning_rate * warm_up * decay

    def optimizer_state(self) -> dict[str, Tensor]:
        """Moments and step counts as ``parameter/kind``, and float16's loss scale."""
        state = {
            f"{name}/{kind}": value
            for name, weight in self.parameters.items()
            for kind, value in self.optimizer.state[weight].items()
        }
        scaling = self.scaler.state_dict()
        return state | {f"scaler/{kind}": torch.tensor(value, dtype=torch.float64) for kind, value in scaling.items()}

    def load_optimizer_state(self, state: Mapping[str, Tensor]) -> None:
        for key, value in state.items():
            name, kind = key.split("/")
            if name == "scaler":
                scaling = self.scaler.state_dict()
                self.scaler.load_state_dict(scaling | {kind: type(scaling.get(kind, 0))(value)})
            else:
                weight = self.parameters[name]
                # The fused optimisers walk memory in order, so a moment needs its parameter's strides.
                restored = torch.empty_like(weight).copy_(value) if value.ndim else value.to(weight.device, copy=True)
                self.optimizer.state[weight][kind] = restored
