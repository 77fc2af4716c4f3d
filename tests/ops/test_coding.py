import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.models.detection._utils import BoxCoder

from benchmarks.workloads import clustered_boxes, seeded
from ssd_ext import reference
from tests.ops.cases import FLOAT_TYPES, INF, NAN, edge_sizes, floats, lattice_boxes, seeds

PRIOR = floats([[10, 20, 30, 60]])  # centre (20, 40), size 20 x 40


def draw(name, shape, seed, priors_per_item=False):
    """The op's first argument and priors."""
    priors = lattice_boxes(shape if priors_per_item else shape[-1:], seed, spoiled=0) / 7
    if name == "encode":
        return lattice_boxes(shape, seed + 1, spoiled=0) / 9, priors
    return torch.randn(*shape, 4, generator=seeded(seed)) * 3, priors


def test_worked_example(ops):
    box, offsets = floats([[2, 22, 42, 42]]), floats([[1, -2, 5 * math.log(2), -5 * math.log(2)]])
    assert_close(ops.encode(box, PRIOR), offsets)
    assert_close(ops.decode(offsets, PRIOR), box)
    assert_close(ops.encode(box, PRIOR, (1, 0.5)), offsets * floats([0.1, 0.1, 0.4, 0.4]))


def test_agrees_with_torchvision(ops):
    boxes, priors = clustered_boxes(2000).split(1000)
    coder = BoxCoder((10, 10, 5, 5))
    offsets = coder.encode_single(boxes, priors)
    assert_close(ops.encode(boxes, priors), offsets, rtol=1e-5, atol=1e-4)
    assert_close(ops.decode(offsets, priors), coder.decode_single(offsets, priors), rtol=1e-5, atol=1e-3)


def test_growth_is_capped_and_has_no_gradient_past_the_cap(ops):
    offsets = floats([[[0, 0, 21, INF]], [[0, 0, -1000, -INF]]]).requires_grad_()
    boxes = ops.decode(offsets, PRIOR)
    assert_close(boxes, floats([[[20 - 625, 40 - 1250, 20 + 625, 40 + 1250]], [[20, 40, 20, 40]]]))
    boxes[..., 2:].sum().backward()
    assert_close(offsets.grad, floats([[[2, 4, 0, 0]]] * 2))


def test_nan_reaches_only_its_own_axis(ops):
    assert ops.decode(floats([[0, 0, NAN, 0]]), PRIOR).isnan().tolist() == [[True, False, True, False]]
    assert ops.decode(floats([[0, NAN, 0, 0]]), PRIOR).isnan().tolist() == [[False, True, False, True]]


def test_encoding_boxes_without_area_follows_the_logarithm(ops):
    offsets = ops.encode(floats([[[20, 50, 20, 30]], [[10, 20, 30, INF]]]), PRIOR)
    assert_close(offsets, floats([[[0, 0, -INF, NAN]], [[0, INF, 0, INF]]]), equal_nan=True)


def test_sizes_are_accurate_over_the_whole_range(ops):
    growth = torch.linspace(-400, 20, 3001)[:, None].expand(-1, 2)
    offsets, priors = torch.cat([torch.zeros_like(growth), growth], 1), floats([[-1, -1, 1, 1]]).repeat(3001, 1)
    boxes = reference.decode(offsets, priors)
    assert_close(ops.decode(offsets, priors), boxes, rtol=1e-6, atol=0)
    assert_close(ops.encode(boxes, priors), offsets, rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("name", ["encode", "decode"])
@given(
    leading=st.sampled_from([(), (1,), (3,), (2, 3), (0,)]),
    count=edge_sizes(1025),
    priors_per_item=st.booleans(),
    variances=st.sampled_from([(0.1, 0.2), (1, 1), [0.3, 0.05]]),
    dtype=st.sampled_from(FLOAT_TYPES),
    seed=seeds,
)
def test_values_and_gradients_equal_twin(kernels, name, leading, count, priors_per_item, variances, dtype, seed):
    first, priors = draw(name, (*leading, count), seed, priors_per_item)
    first = first.to(dtype).requires_grad_()
    actual, expected = (getattr(module, name)(first, priors, variances) for module in (kernels, reference))
    assert_close(actual, expected)
    upstream = torch.randn(expected.shape, generator=seeded(seed), dtype=expected.dtype)
    gradients = [torch.autograd.grad(result, first, upstream)[0] for result in (actual, expected)]
    assert_close(*gradients, **({"rtol": 1e-5, "atol": 1e-4} if dtype == torch.float32 else {}))


@pytest.mark.parametrize("name", ["encode", "decode"])
def test_gradcheck(ops, name):
    first, priors = draw(name, (2, 3), 0)
    assert torch.autograd.gradcheck(lambda x: getattr(ops, name)(x, priors), first.double().requires_grad_())
