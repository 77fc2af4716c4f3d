import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import sigmoid_focal_loss

import ssd_ext
from benchmarks.workloads import seeded
from ssd_ext import reference
from tests.ops.calls import sample
from tests.ops.cases import FLOAT_TYPES, INF, NAN, ON_RUNNER, assert_same, batch_sizes, edge_sizes, floats, seeds

LAYOUTS = {
    "rows": lambda t: t,
    "columns": lambda t: t.mT.contiguous().mT,
    "wider_rows": lambda t: F.pad(t, (5, 0), value=NAN)[..., 5:],
    "longer_columns": lambda t: F.pad(t.mT, (1, 2), value=NAN).contiguous().mT[:, 1:-2],
    "spaced": lambda t: torch.stack([t, t + NAN], 3)[..., 0],
}


def random_case(batch, priors, columns, seed=0, special=0.1):
    rng = seeded(seed)
    matches = torch.randint(-2, 3, (batch, priors), generator=rng)
    matches[torch.rand(batch, priors, generator=rng) > special] = -1
    logits = torch.randn(batch, priors, columns, generator=rng) * 4 - 2
    return logits, torch.randint(columns, (batch, 3), generator=rng), matches


def with_gradient(op, logits, *args, **options):
    logits = logits.detach().requires_grad_()
    loss = op(logits, *args, **options)
    return loss.detach(), torch.autograd.grad(loss, logits, torch.arange(len(loss)) / 2 + 1)[0]


def one_hot(labels, matches, columns):
    return F.one_hot(labels.gather(1, matches.clamp(min=0)), columns) * (matches >= 0)[..., None]


def test_on_paper(ops):
    """sigmoid(ln 3) is 3/4."""
    logits = floats([[[math.log(3), 0], [0, -math.log(3)], [9, 9]]])
    terms = [
        0.75 * (3 / 4) ** 2 * math.log(4),
        0.25 / 4 * math.log(2),
        0.75 / 4 * math.log(2),
        0.75 / 16 * math.log(4 / 3),
    ]
    assert_close(ops.focal_loss(logits, [torch.tensor([0, 1])], torch.tensor([[1, -1, -2]])), floats([sum(terms)]))


@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2), (None, 2), (0.75, 1.5), (0.25, 0), (1, 1)])
def test_equals_torchvision(ops, alpha, gamma):
    def stock(logits, labels, matches):
        terms = sigmoid_focal_loss(logits, one_hot(labels, matches, 7).double(), alpha or -1, gamma)
        return (terms * (matches != -2)[..., None]).sum((1, 2))

    logits, *rest = random_case(2, 50, 7, special=0.5)
    assert_close(
        with_gradient(ops.focal_loss, logits.double(), *rest, alpha=alpha, gamma=gamma),
        with_gradient(stock, logits.double(), *rest),
    )


@pytest.mark.parametrize("gamma", [0, 2, 0.5])
def test_quality_and_smoothing_follow_the_formula(ops, gamma):
    quality = torch.rand(2, 50, generator=seeded(1), dtype=torch.float64)

    def formula(logits, labels, matches):
        t = one_hot(labels, matches, 7) * quality[..., None]
        entropy = F.binary_cross_entropy_with_logits(logits, t * 0.8 + 0.1, reduction="none")
        terms = (0.3 * t + 0.7 * (1 - t)) * (t - logits.sigmoid()).abs() ** gamma * entropy
        return (terms * (matches != -2)[..., None]).sum((1, 2))

    logits, labels, matches = random_case(2, 50, 7, special=0.5)
    options = {"alpha": 0.3, "gamma": gamma, "quality": quality.masked_fill(matches < 0, NAN), "label_smoothing": 0.2}
    assert_close(
        with_gradient(ops.focal_loss, logits.double(), labels, matches, **options),
        with_gradient(formula, logits.double(), labels, matches),
    )


def assert_equals_twin(op, logits, labels, matches, **options):
    loss, gradient = with_gradient(op, logits, labels, matches, **options)
    expected = with_gradient(reference.focal_loss, logits.double(), labels, matches, **options)
    assert gradient.dtype == logits.dtype
    rtol = 1e-10 if logits.dtype == torch.float64 else 1e-5
    assert_close(loss.double(), expected[0], rtol=rtol, atol=0.01 * rtol)
    assert_close(gradient.double(), expected[1], rtol=max(rtol, torch.finfo(logits.dtype).eps), atol=0.1 * rtol)
    assert not gradient[matches == -2].any()


@given(
    shape=st.tuples(batch_sizes, edge_sizes(600), st.sampled_from([1, 2, 3, 5, 8, 16, 33, 91])),
    seed=seeds,
    special=st.sampled_from([0.02, 1, 0]),
    dtype=st.sampled_from(FLOAT_TYPES),
    layout=st.sampled_from(list(LAYOUTS)),
    gamma=st.sampled_from([2, 0, 1.5]),
    smoothing=st.sampled_from([0, 0.1]),
    graded=st.booleans(),
)
def test_equals_the_twin(device, shape, seed, special, dtype, layout, gamma, smoothing, graded):
    logits, labels, matches = (tensor.to(device) for tensor in random_case(*shape, seed, special))
    quality = torch.rand(shape[:2], generator=seeded(seed)).to(device) if graded else None
    logits = LAYOUTS[layout](logits.to(dtype))
    assert_equals_twin(
        ssd_ext.focal_loss, logits, labels, matches, gamma=gamma, label_smoothing=smoothing, quality=quality
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("priors", "columns"), [(4501, 3), (5, 4501), (4501, 1), (700, 11)])
def test_lines_longer_than_a_tile(kernels, layout, dtype, priors, columns):
    logits, labels, matches = random_case(2, priors, columns, special=0.6)

    def op(logits, *rest):
        return ssd_ext.focal_loss(
            LAYOUTS[layout](logits.to(kernels.device)), *(t.to(kernels.device) for t in rest)
        ).cpu()

    assert_equals_twin(op, logits.to(dtype), labels, matches)


@pytest.mark.parametrize("gamma", [2, 0, 1.5, 0.25])
@pytest.mark.parametrize("match", [0, -1])
def test_each_score_keeps_its_relative_precision(ops, gamma, match):
    """Also where the loss is tiny, as it is for most of a trained network's scores."""
    logits = torch.cat([torch.linspace(-25, 25, 101), floats([-1e4, 1e4, -1e30, 1e30, -0.0, 1e-40])])[:, None, None]
    args = torch.zeros(len(logits), 1, dtype=torch.int64), torch.full((len(logits), 1), match)
    expected = with_gradient(reference.focal_loss, logits.double(), *args, gamma=gamma)
    actual = with_gradient(ops.focal_loss, logits, *args, gamma=gamma)
    if ops.module is reference:  # autograd's slope of sigmoid is p (1 - p), which loses its digits as p nears 1
        actual, expected = actual[0], expected[0]
    assert_close(actual, expected, rtol=1e-5, atol=1e-36, check_dtype=False)


@pytest.mark.parametrize("gamma", [0.5, 1, 2])
def test_a_score_equal_to_its_quality_has_no_loss_and_no_slope(ops, gamma):
    zero = torch.zeros(1, 1, dtype=torch.int64)
    result = with_gradient(ops.focal_loss, torch.zeros(1, 1, 1), zero, zero, gamma=gamma, quality=floats([[0.5]]))
    assert_same(result, (torch.zeros(1), torch.zeros(1, 1, 1)))


@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize("match", [0, -1, -2])
@pytest.mark.parametrize("gamma", [0, 2, 1.5])
def test_a_logit_that_is_not_finite_spoils_only_its_image(ops, value, match, gamma):
    logits, labels, matches = random_case(2, 40, 3)
    expected = with_gradient(ops.focal_loss, logits, labels, matches, gamma=gamma)
    logits[0, 37, labels[0, 0]], matches[0, 37] = value, match
    for actual, clean in zip(
        with_gradient(ops.focal_loss, logits, labels, matches, gamma=gamma), expected, strict=True
    ):
        assert actual[0].isnan().all()
        assert_same(actual[1], clean[1])


def test_listed_labels_equal_padded_ones(ops):
    """More images than one CUDA launch takes, some without labels, and padding that is never read."""
    logits, labels, matches = random_case(131, 5, 3, special=0.7)
    counts = torch.arange(131) % 4
    matches = torch.where(matches < counts[:, None], matches, -1).int()
    listed = [row[:count].short() if count else torch.tensor([]) for row, count in zip(labels, counts, strict=True)]
    padded = labels.masked_fill(torch.arange(3) >= counts[:, None], 10**6)
    assert_same(*(with_gradient(ops.focal_loss, logits, given, matches) for given in (listed, padded)))


@pytest.mark.parametrize(
    ("label", "match", "message"), [(3, 0, "from 0 to 2.* got 3"), (-1, 0, "got -1"), (0, 1, "is 1, but")]
)
def test_bad_labels_and_matches(ops, label, match, message):
    args = torch.zeros(2, 1, 3), [torch.tensor([label]), torch.tensor([1, 2])], torch.tensor([[match], [1]])
    if ops.module is ssd_ext and ops.device.type == "cpu" and not ON_RUNNER:
        with pytest.raises(ValueError, match=message):
            ops.focal_loss(*args)
    else:
        assert ops.focal_loss(*args).isnan().tolist() == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": -1}, "alpha .* -1"),
        ({"gamma": -2}, "gamma .* -2"),
        ({"gamma": NAN}, "gamma .* nan"),
        ({"label_smoothing": 1.5}, "label_smoothing .* 1.5"),
        ({"quality": torch.ones(3, 5)}, r"quality .* \[3, 5\]"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ssd_ext.focal_loss(*sample("focal_loss"), **options)


def test_channels_first_logits_get_a_hint():
    logits, *rest = sample("focal_loss")
    with pytest.raises(ValueError, match=r"logits\.mT"):
        ssd_ext.focal_loss(logits.mT, *rest)


def test_the_gradient_is_the_only_large_allocation():
    logits, labels, matches = random_case(2, 500, 20)
    logits = LAYOUTS["columns"](logits.half())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        gradient = with_gradient(ssd_ext.focal_loss, logits, labels, matches)[1]
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert logits.nbytes <= allocated < 1.1 * logits.nbytes
    assert gradient.stride() == logits.stride()


def test_subnormal_numbers_work_again_afterwards():
    with_gradient(ssd_ext.focal_loss, *random_case(1, 5, 2))
    assert (floats([1e-40]) * 2).item() > 1e-40
