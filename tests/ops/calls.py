"""A sample call of every op, for the tests of what all ops promise."""

from functools import cache

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import checks, workloads
from ssd_ext import reference
from tests.ops.cases import assert_same

OPS = reference.__all__
SYNC_FREE_OPS = [name for name in OPS if name not in ("nms", "batched_nms")]
DIFFERENTIABLE_ARGUMENTS = {"encode": 1, "decode": 1, "multibox_loss": 2}  # how many, from the first


@cache
def _samples(large, columns, seed):
    batch, priors = (5, workloads.ssd300_priors()) if large else (3, workloads.small_priors()[-333:])
    logits, offsets, _ = workloads.trained_head(batch, priors, columns, seed)
    boxes, labels = workloads.random_targets(batch, (1, 9), columns - 1, seed=seed).padded()
    boxes, labels = (torch.nn.functional.pad(t, (0, 0) * (t.ndim - 2) + (0, 9 - t.shape[1])) for t in (boxes, labels))
    decoded, scores = reference.decode(offsets, priors), logits.softmax(2)
    flat = workloads.scored_boxes("clustered", 20_000 if large else 300, seed)
    return {
        "box_iou": (priors, decoded[0, :77]),
        "match": (priors, boxes),
        "encode": (decoded, priors),
        "decode": (offsets, priors),
        "mine_hard_negatives": (-scores[..., 0].log(), reference.match(priors, boxes)),
        "multibox_loss": (logits, offsets, priors, boxes, labels),
        "nms": (*flat, 0.5),
        "batched_nms": (*flat, torch.arange(len(flat[0])) % 7, 0.5),
        "multiclass_nms": (decoded, scores),
        "detect": (logits, offsets, priors),
    }


def sample(name, device="cpu", large=False, columns=21, seed=0):
    """Fresh arguments. Their shapes do not depend on the seed."""
    return each_tensor(lambda tensor: tensor.to(device, copy=True), _samples(large, columns, seed)[name])


def each_tensor(function, tree):
    return tree_map_only(torch.Tensor, function, tree)


def each_float(function, tree):
    return each_tensor(lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, tree)


def as_leaves(name, args):
    """The arguments, with the differentiable ones requiring a gradient."""
    count = DIFFERENTIABLE_ARGUMENTS.get(name, 0)
    return (*(tensor.detach().requires_grad_() for tensor in args[:count]), *args[count:])


def outcome(op, name, args):
    """The op's result, followed by its gradients if it has any."""
    if name not in DIFFERENTIABLE_ARGUMENTS:
        return op(*args)
    args = as_leaves(name, args)
    results = tree_leaves(op(*args))
    upstream = [result.detach() if result.ndim else torch.ones_like(result) for result in results]
    gradients = torch.autograd.grad(results, args[: DIFFERENTIABLE_ARGUMENTS[name]], upstream)
    return (*(result.detach() for result in results), *gradients)


def assert_agree(name, actual, expected):
    """Exactly, except where exp, log and sums may differ in their last bits."""
    actual, expected = each_tensor(torch.Tensor.cpu, (actual, expected))
    if name == "detect":
        checks.assert_detections_close(actual, expected)
    elif name in DIFFERENTIABLE_ARGUMENTS:
        for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            rtol = 1e-10 if theirs.dtype == torch.float64 else max(1e-4, 2 * torch.finfo(theirs.dtype).eps)
            assert_close(ours, theirs, rtol=rtol, atol=0.01 * rtol * theirs.abs().max().item())
    else:
        assert_same(actual, expected)
