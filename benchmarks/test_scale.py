"""A million boxes on a CPU, within stated time and memory."""

import pytest
import torch

import ssd_ext
from benchmarks import checks, measuring, workloads
from ssd_ext import reference


def measure(benchmark, op, title, run, check, seconds, megabytes):
    result, peak = measuring.with_peak_bytes(run, "cpu")
    check(result)
    benchmark.group = f"scale-{title}"
    benchmark.extra_info.update(device="cpu", op=op, title=title, contender="ours", scale=True, peak_bytes=peak)
    measuring.time_calls(benchmark, run)
    assert benchmark.disabled or benchmark.stats.stats.median < seconds
    assert peak is None or peak < megabytes * 1e6


def test_scale_match_ours(benchmark):
    priors = workloads.grid_priors([500], [1 / 500], [0.01, 0.02], [4])
    boxes = workloads.random_targets(1, (2000, 2000), 1, (0.004, 0.05)).boxes

    def check(matches):
        assert matches.unique().tolist() == list(range(-1, 2000))
        by_threshold = ssd_ext.match(priors, boxes, force="none")
        assert (matches != by_threshold).sum() <= 2000
        assert torch.equal(by_threshold[:, ::199], reference.match(priors[::199], boxes, force="none"))

    measure(benchmark, "match", "2,000 boxes, 1,000,000 priors", lambda: ssd_ext.match(priors, boxes), check, 3, 150)


@pytest.mark.parametrize(("kind", "seconds"), [("scattered", 2), ("identical", 1)])
def test_scale_nms_ours(benchmark, kind, seconds):
    boxes, scores = workloads.scored_boxes(kind, 1_000_000)

    def check(kept):
        checks.assert_greedy(kept, boxes, scores, None, 0.5)

    measure(benchmark, "nms", f"1,000,000 {kind} boxes", lambda: ssd_ext.nms(boxes, scores, 0.5), check, seconds, 300)
