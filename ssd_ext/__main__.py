"""``python -m ssd_ext``: prints what was built, and checks every op against its twin on every device present."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import ssd_ext
from ssd_ext import reference
from ssd_ext.dispatch import has_kernels, kernels
from ssd_ext.samples import Sample, Scene, all_samples


def main() -> int:
    print(f"ssd_ext built with {kernels.compiler}, running under torch {torch.__version__}")
    threads = f"{torch.get_num_threads()} threads" if kernels.openmp else "one thread (built without OpenMP)"
    print(f"CPU kernels: {kernels.instruction_set} (usable here: {', '.join(kernels.instruction_sets)}), {threads}")
    print(f"CUDA kernels: {kernels.cuda or 'not built'}")
    failures, scene = 0, _random_scene()
    for device in _devices():
        has_own_kernels = has_kernels(torch.empty(0, device=device))
        print(f"\n{device}: {'kernels' if has_own_kernels else 'no kernels, so the twins run'}")
        for name, sample in all_samples().items():
            try:
                _check(name, sample, scene, device)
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


def _check(name: str, sample: Sample, scene: Scene, device: str) -> None:
    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    args = sample.arguments(scene)
    for options in [{}, *sample.options(scene)]:
        moved_options = {key: moved(value) for key, value in options.items()}
        found = sample.outcome(getattr(ssd_ext, name), *map(moved, args), **moved_options)
        expected = sample.outcome(getattr(reference, name), *args, **options)
        rtol, atol = (0, 0) if sample.exact else (1e-4, 1e-5)
        torch.testing.assert_close(found, expected, check_device=False, rtol=rtol, atol=atol)


def _random_scene() -> Scene:
    """Make a small scene, in which no two of the best scores are close enough for the last bit of exp to swap them."""
    generator = torch.Generator().manual_seed(0)
    batch, prior_count, box_count, columns = 2, 600, 9, 5

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    def random_boxes(*shape: int) -> Tensor:
        corner = 0.7 * uniform(*shape, 2)
        return torch.cat([corner, corner + 0.05 + 0.3 * uniform(*shape, 2)], -1)

    priors, boxes = random_boxes(prior_count), random_boxes(batch, box_count)
    logits, offsets = 4 * uniform(batch, prior_count, columns) - 2, uniform(batch, prior_count, 4) - 0.5
    return Scene(
        priors=priors,
        boxes=boxes,
        labels=1 + (uniform(batch, box_count) * (columns - 1)).long(),
        matches=reference.match(priors, boxes),
        logits=logits,
        scores=logits.softmax(2),
        offsets=offsets,
        predicted=reference.decode(offsets, priors),
        candidates=random_boxes(1500),
        candidate_scores=uniform(1500),
    )


if __name__ == "__main__":
    sys.exit(main())
