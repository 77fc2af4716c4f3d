import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workloads import seeded
from ssd_ext import reference
from tests.ops import by_the_book
from tests.ops.cases import INF, NAN, assert_same, batch_sizes, edge_sizes, floats, seeds, tied_scores

LOSSES = {
    "spread": lambda shape, rng: torch.randn(shape, generator=rng).mul(4).exp(),
    "signed": lambda shape, rng: torch.randn(shape, generator=rng),
    "last_bits": lambda shape, rng: 1 + torch.randint(300, shape, generator=rng) * 2.0**-23,
    "last_bits_of_float64": lambda shape, rng: 1 + torch.rand(shape, generator=rng, dtype=torch.float64) * 1e-12,
    "constant": lambda shape, rng: torch.ones(shape),
    "rising": lambda shape, rng: torch.arange(shape[1]).float().expand(shape),
    "periodic": lambda shape, rng: (torch.arange(shape[1]) % 16 == 0) + torch.rand(shape, generator=rng),
}


def random_matches(shape, positive_share, seed):
    chance = torch.rand(shape, generator=seeded(seed))
    return torch.where(chance < positive_share, 3, torch.where(chance > 0.9, torch.where(chance > 0.97, -7, -2), -1))


def chosen(mask):
    return [row.nonzero()[:, 0].tolist() for row in mask]


def test_worked_example(ops):
    loss = floats([[9, 8, 1, 5, 3, 3]] * 2)
    matches = torch.tensor([[0, -2, -1, -1, -1, -1], [-1] * 6])
    assert chosen(ops.mine_hard_negatives(loss, matches)) == [[3, 4, 5], []]
    assert chosen(ops.mine_hard_negatives(loss, matches, ratio=1.5, min_negatives=1)) == [[3, 4], [0]]
    assert chosen(ops.mine_hard_negatives(loss, matches, ratio=1e30)) == [[2, 3, 4, 5], []]
    assert chosen(ops.mine_hard_negatives(loss, matches, min_negatives=2**40)) == [[2, 3, 4, 5], [0, 1, 2, 3, 4, 5]]


def test_order_of_special_values(ops):
    loss, matches = floats([[-INF, -0.0, 0.0, INF, -NAN, NAN, -1]]), torch.full((1, 7), -1)
    order = [4, 5, 3, 1, 2, 6, 0]
    for count in range(8):
        assert chosen(ops.mine_hard_negatives(loss, matches, min_negatives=count)) == [sorted(order[:count])]


@pytest.mark.parametrize(("ratio", "positives", "expected"), [(0.1, 10, 1), (1.1, 50, 56), (1 + 1e-9, 2, 3)])
def test_the_count_is_rounded_up_in_double(ops, ratio, positives, expected):
    matches = torch.tensor([[0] * positives + [-1] * 100])
    assert ops.mine_hard_negatives(torch.ones(matches.shape), matches, ratio=ratio).sum() == expected


@given(
    batch=batch_sizes,
    count=edge_sizes(1025),
    share=st.sampled_from([0.05, 0.3, 0, 1]),
    ratio=st.sampled_from([3, 0.5, 2.7, 0]),
    least=st.sampled_from([0, 1, 40]),
    seed=seeds,
)
def test_follows_the_definition(ops, batch, count, share, ratio, least, seed):
    loss, matches = tied_scores((batch, count), seed), random_matches((batch, count), share, seed)
    mask = ops.mine_hard_negatives(loss, matches, ratio=ratio, min_negatives=least)
    assert (mask.shape, mask.dtype) == (loss.shape, torch.bool)
    assert chosen(mask) == [
        by_the_book.mine_hard_negatives(*row, ratio, least) for row in zip(loss, matches, strict=True)
    ]


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize(("count", "share"), [(8732, 0.002), (8732, 0.2), (70_001, 0.01)])
def test_equals_twin_on_long_rows(kernels, kind, count, share):
    loss, matches = LOSSES[kind]((2, count), seeded(0)), random_matches((2, count), share, 1)
    assert_same(kernels.mine_hard_negatives(loss, matches), reference.mine_hard_negatives(loss, matches))
