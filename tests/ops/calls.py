"""A sample call of every op, for the tests of what all ops promise."""

from functools import cache

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import checks, workloads
from ssd_ext import Detections, reference
from ssd_ext.samples import Scene, all_samples
from tests.ops.cases import assert_same

SAMPLES = all_samples()
OPS = list(SAMPLES)
SYNC_FREE_OPS = [name for name in OPS if SAMPLES[name].fixed_shape]
DIFFERENTIABLE_ARGUMENTS = {name: found.differentiable for name, found in SAMPLES.items() if found.differentiable}


class Recorder(TorchDispatchMode):
    """Notes the calls that reach the ``ssd_ext`` namespace, whatever their schemas are."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ssd_ext":
            self.calls.append((op, args, kwargs))
        return op(*args, **(kwargs or {}))


@cache
def scene(large=False, columns=21, seed=0):
    batch, priors = (5, workloads.ssd300_priors()) if large else (3, workloads.small_priors()[-333:])
    logits, offsets, _ = workloads.trained_head(batch, priors, columns, seed)
    boxes, labels = workloads.random_targets(batch, (1, 9), columns - 1, seed=seed).padded()
    boxes, labels = (torch.nn.functional.pad(t, (0, 0) * (t.ndim - 2) + (0, 9 - t.shape[1])) for t in (boxes, labels))
    decoded, scores = reference.decode(offsets, priors), logits.softmax(2)
    flat = workloads.scored_boxes("clustered", 20_000 if large else 300, seed)
    return Scene(priors, boxes, labels, reference.match(priors, boxes), logits, scores, offsets, decoded, *flat)


def sample(name, device="cpu", large=False, columns=21, seed=0):
    """Fresh arguments. Their shapes do not depend on the seed."""
    return each_tensor(
        lambda tensor: tensor.to(device, copy=True), SAMPLES[name].arguments(scene(large, columns, seed))
    )


def sample_options(name, device="cpu"):
    """Sets of keywords to go with ``sample(name)``."""
    return each_tensor(lambda tensor: tensor.to(device, copy=True), SAMPLES[name].options(scene()))


def each_tensor(function, tree):
    return tree_map_only(torch.Tensor, function, tree)


def each_float(function, tree):
    return each_tensor(lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, tree)


def as_leaves(name, args):
    """The arguments, with the differentiable ones requiring a gradient."""
    count = DIFFERENTIABLE_ARGUMENTS.get(name, 0)
    return (*(tensor.detach().requires_grad_() for tensor in args[:count]), *args[count:])


def outcome(op, name, args, **options):
    return SAMPLES[name].outcome(op, *args, **options)


def assert_agree(name, actual, expected):
    """Exactly, except where exp, log and sums may differ in their last bits."""
    actual, expected = each_tensor(torch.Tensor.cpu, (actual, expected))
    if SAMPLES[name].exact:
        assert_same(actual, expected)
    elif isinstance(expected, Detections):
        checks.assert_detections_close(actual, expected)
    else:
        for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            if not theirs.is_floating_point():
                assert_same(ours, theirs)
                continue
            rtol = 1e-10 if theirs.dtype == torch.float64 else max(1e-4, 2 * torch.finfo(theirs.dtype).eps)
            assert_close(ours, theirs, rtol=rtol, atol=0.01 * rtol * theirs.abs().max().item())
