"""One training step, and the optimiser state behind it."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

import ssd_ext
from ssd_detector.hardware import autocast, choose_dtype
from ssd_detector.model.network import SSD
from ssd_detector.training.batches import Batch
from ssd_detector.training.distributed import Team
from ssd_detector.training.settings import Resolved

_MAX_GRADIENT_NORM = 10.0  # a batch with few positives, or none, divides its loss by very little
_MAX_WARM_UP_STEPS = 500


class Learner:
    """A model with its optimiser."""

    def __init__(self, model: SSD, settings: Resolved, total_steps: int, team: Team) -> None:
        self.settings, self.total_steps, self.team = settings, total_steps, team
        self.dtype = choose_dtype(settings.precision, team.device)
        self.model = model.to(team.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        model.freeze(settings.freeze)
        self.network = model if team.size == 1 else nn.parallel.DistributedDataParallel(model)
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        groups = [
            {
                "params": [weight for weight in self.parameters.values() if (weight.ndim > 1) == kernels],
                "weight_decay": decay,
            }
            for kernels, decay in ((True, settings.weight_decay), (False, 0.0))
        ]
        self.optimizer = (
            torch.optim.SGD(groups, momentum=0.9, fused=True)
            if settings.optimizer == "sgd"
            else torch.optim.AdamW(groups, fused=True)
        )
        self.scaler = torch.amp.GradScaler(team.device.type, enabled=self.dtype == torch.float16)

    def step(self, batch: Batch, index: int) -> Tensor:
        """Learn from one batch. Nothing here waits for a GPU.

        Returns:
            ``[2]``, this process's share of the batch's classification and localisation losses.
        """
        settings, priors = self.settings, self.model.priors
        with autocast(self.team.device, self.dtype):
            logits, offsets = self.network(batch.images)
        matches = ssd_ext.match(priors, batch.boxes)
        losses = torch.stack(
            ssd_ext.multibox_loss(
                logits,
                offsets,
                priors,
                batch.boxes,
                batch.labels,
                matches=matches,
                ratio=settings.negative_ratio,
                min_negatives=settings.min_negatives,
            )
        )
        if self.team.size > 1:  # divide by the positives of all processes, not by this one's
            positives = (matches >= 0).sum()
            losses = losses * (positives.clamp(min=1) / self.team.sum(positives).clamp(min=1))
        loss = losses[0] + settings.localization_weight * losses[1]

        self.scaler.scale(loss * self.team.size).backward()  # DDP averages gradients, and shares must add up
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.parameters.values(), _MAX_GRADIENT_NORM, foreach=self.team.device.type != "mps")
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate(index)
        self.scaler.step(self.optimizer)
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
