"""Bipartite matching of 10,000 boxes that compete for the same priors, within stated time and memory."""

import pytest
import torch

import ssd_ext
from benchmarks import workloads
from benchmarks.test_scale import measure


def competing_boxes(kind):
    if kind == "large":
        return workloads.random_targets(1, (10_000, 10_000), 1, (0.3, 0.9)).boxes[0]
    return torch.tensor([0.3, 0.3, 0.7, 0.7]) + 1e-3 * torch.rand(10_000, 4, generator=workloads.seeded(0))


@pytest.mark.parametrize("kind", ["large", "nearly identical"])
def test_scale_pairing_ours(benchmark, kind):
    priors, boxes = workloads.ssd300_priors(), competing_boxes(kind)

    def check(matches):
        """In the greedy pairing, no box and prior would both rather have each other."""
        pairs = ssd_ext.match(priors, [boxes], threshold=1)[0]  # nothing else reaches that threshold
        paired = (pairs >= 0).nonzero()[:, 0]
        owners = pairs[paired]
        assert torch.equal(matches[0, paired], owners)
        assert len(owners.unique()) == len(owners)
        iou = ssd_ext.box_iou(priors, boxes)
        held = iou[paired, owners]
        of_prior, of_box = (
            torch.zeros(len(priors)).index_put((paired,), held),
            torch.zeros(len(boxes)).index_put((owners,), held),
        )
        assert not ((iou > of_prior[:, None]) & (iou > of_box)).any()

    title = f"10,000 {kind} boxes, 8,732 priors"
    measure(benchmark, "match", title, lambda: ssd_ext.match(priors, [boxes]), check, 0.5, 20)
