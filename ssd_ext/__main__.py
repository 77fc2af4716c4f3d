"""``python -m ssd_ext``: prints what was built, and checks every op against its twin on every device present."""

import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import ssd_ext
from ssd_ext.dispatch import has_kernels, kernels

_Check = Callable[[ModuleType], Any]


def main() -> int:
    print(f"ssd_ext built with {kernels.compiler}, running under torch {torch.__version__}")
    threads = f"{torch.get_num_threads()} threads" if kernels.openmp else "one thread (built without OpenMP)"
    print(f"CPU kernels: {kernels.instruction_set} (usable here: {', '.join(kernels.instruction_sets)}), {threads}")
    print(f"CUDA kernels: {kernels.cuda or 'not built'}")
    failures = 0
    for device in _devices():
        runs_twins = not has_kernels(torch.empty(0, device=device))
        print(f"\n{device}: {'no kernels, so the twins run' if runs_twins else 'kernels'}")
        for (name, check), twin_check in zip(_checks(device).items(), _checks("cpu").values(), strict=True):
            try:
                found, expected = check(ssd_ext), twin_check(ssd_ext.reference)
                torch.testing.assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-5)
                print(f"  {name:20} ok")
            except (AssertionError, RuntimeError) as error:
                failures += 1
                print(f"  {name:20} FAILED: {error}")
    return 1 if failures else 0


def _devices() -> Iterator[str]:
    yield "cpu"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        yield from (f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count()))


def _checks(device: str) -> dict[str, _Check]:
    """Give a call of each op, on inputs that are the same on every device."""
    generator = torch.Generator().manual_seed(0)
    batch, prior_count, box_count, columns = 2, 1500, 9, 5

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator).to(device)

    def random_boxes(*shape: int) -> Tensor:
        corner = uniform(*shape, 2)
        return torch.cat([corner, corner + 0.05 + 0.3 * uniform(*shape, 2)], -1)

    priors, boxes, predicted = (
        random_boxes(prior_count),
        random_boxes(batch, box_count),
        random_boxes(batch, prior_count),
    )
    labels = 1 + (uniform(batch, box_count) * (columns - 1)).long()
    logits, offsets = 8 * uniform(batch, prior_count, columns) - 4, uniform(batch, prior_count, 4) - 0.5
    scores, classes = uniform(batch, prior_count, columns), (uniform(prior_count) * columns).long()
    matches = torch.where(uniform(batch, prior_count) < 0.02, 0, -1)

    def loss_and_gradients(ops: ModuleType) -> tuple[Tensor, ...]:
        heads = (logits.clone().requires_grad_(), offsets.clone().requires_grad_())
        losses = ops.multibox_loss(*heads, priors, boxes, labels)
        return *losses, *torch.autograd.grad(losses, heads)

    return {
        "box_iou": lambda ops: ops.box_iou(boxes[0], priors),
        "match": lambda ops: [ops.match(priors, boxes, force=rule) for rule in ("bipartite", "argmax", "ties", "none")],
        "encode": lambda ops: ops.encode(predicted, priors),
        "decode": lambda ops: ops.decode(offsets, priors),
        "mine_hard_negatives": lambda ops: ops.mine_hard_negatives(scores[..., 0], matches),
        "multibox_loss": loss_and_gradients,
        "nms": lambda ops: ops.nms(priors, scores[0, :, 0], 0.5),
        "batched_nms": lambda ops: ops.batched_nms(priors, scores[0, :, 0], classes, 0.5),
        "multiclass_nms": lambda ops: ops.multiclass_nms(predicted, scores),
        # Few detections, so that no two scores are close enough for the last bit of exp to swap them.
        "detect": lambda ops: ops.detect(logits, offsets, priors, image_size=(1, 1), max_detections=20),
    }


if __name__ == "__main__":
    sys.exit(main())
