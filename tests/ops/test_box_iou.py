import pytest
import torch
import torchvision
from hypothesis import given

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
