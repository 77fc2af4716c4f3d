import itertools

import pytest
import torch
import torchvision
from hypothesis import given

import ssd_ext
from benchmarks.workloads import BOX_KINDS
from ssd_ext import reference
from tests.ops.cases import UNUSABLE_BOXES, assert_same, edge_sizes, extents, floats, lattice_boxes, seeds


def test_worked_example(ops):
    a = floats([[0, 0, 2, 2], [-4, -4, 0, 0]])
    b = floats([[0, 0, 2, 2], [1, 0, 3, 2], [2, 0, 4, 2], [-2, -2, 0, 0]])
    assert_same(ops.box_iou(a, b), floats([[1, 1 / 3, 0, 0], [0, 0, 0, 1 / 4]]))


def test_unusable_boxes_overlap_nothing(ops):
    others = torch.cat([UNUSABLE_BOXES, floats([[0, 0, 4, 4]])])
    assert_same(ops.box_iou(UNUSABLE_BOXES, others), torch.zeros(10, 11))
    assert_same(ops.box_iou(others, UNUSABLE_BOXES), torch.zeros(11, 10))


@pytest.mark.parametrize("kind", BOX_KINDS)
@pytest.mark.parametrize(("rows", "columns"), [(300, 501), (2001, 3), (1, 2001)])
def test_equals_torchvision_bit_for_bit(ops, kind, rows, columns):
    a, b = BOX_KINDS[kind](rows + columns, 0).split([rows, columns])
    assert_same(ops.box_iou(a, b), torchvision.ops.box_iou(a, b))


@given(rows=edge_sizes(65), columns=edge_sizes(257), extent=extents, seed=seeds)
def test_equals_twin(kernels, rows, columns, extent, seed):
    a, b = lattice_boxes((rows,), seed, extent) / 7, lattice_boxes((columns,), seed + 1, extent) / 7
    assert_same(kernels.box_iou(a, b), reference.box_iou(a, b))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64])
def test_integers_are_converted_before_they_can_overflow(ops, dtype):
    a, b = torch.tensor([[0, 0, 200, 200]], dtype=dtype), torch.tensor([[100, 0, 200, 200]], dtype=dtype)
    assert_same(ops.box_iou(a, b), floats([[0.5]]))


def test_refuses_to_drop_a_gradient(kernels):
    boxes = floats([[0, 0, 1, 1]]).requires_grad_()
    for pair in [(boxes, boxes.detach()), (boxes.detach(), boxes)]:
        with pytest.raises((ValueError, RuntimeError), match="grad"):
            kernels.box_iou(*pair)
    with torch.no_grad():
        assert kernels.box_iou(boxes, boxes).tolist() == [[1]]


@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((3,), (3,)), ((3,), ()), ((), (2,)), ((1,), (3,)), ((2, 1), (3,)), ((0,), (1,)), ((2, 0), ())],
)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (5, 3), (300, 7), (2, 2100), (0, 4), (4, 0)])
def test_leading_dimensions_broadcast(ops, a_batch, b_batch, rows, columns):
    a, b = lattice_boxes((*a_batch, rows), 0), lattice_boxes((*b_batch, columns), 1)
    batch = torch.broadcast_shapes(a_batch, b_batch)
    expected = torch.empty(*batch, rows, columns)
    for image in itertools.product(*map(range, batch)):
        expected[image] = reference.box_iou(a.expand(*batch, -1, -1)[image], b.expand(*batch, -1, -1)[image])
    assert_same(ops.box_iou(a, b), expected)


def test_threads_share_a_batch(set_threads):
    a, b = lattice_boxes((5, 701), 0), lattice_boxes((5, 37), 1)
    set_threads(3)
    assert_same(ssd_ext.box_iou(a, b), reference.box_iou(a, b))


def test_leading_dimensions_that_do_not_broadcast(kernels):
    with pytest.raises(ValueError, match=r"\[2, 5, 4\] and \[3, 6, 4\]"):
        kernels.box_iou(torch.zeros(2, 5, 4), torch.zeros(3, 6, 4))
