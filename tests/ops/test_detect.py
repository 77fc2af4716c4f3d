import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks import workloads
from benchmarks.checks import assert_detections_close, assert_lists_close
from benchmarks.peers.with_torchvision import ssd_postprocess
from ssd_ext import reference
from tests.ops.cases import INF, NAN, SELECTIONS, assert_same, batch_sizes, edge_sizes, floats, seeds

PRIORS = floats([[-2, -2, 10, 10], [-1, -2, 11, 10], [20, 0, 30, 10]])  # the first two overlap
STILL = torch.zeros(1, 3, 4)
activations = pytest.mark.parametrize("activation", ["softmax", "sigmoid"])


def assert_equals_twin(kernels, *head, **options):
    assert_detections_close(kernels.detect(*head, **options), reference.detect(*head, **options))


def test_worked_example_with_softmax(ops):
    logits = floats([[[1, 8, 1], [2, 6, 2], [700, 299, 1]]]).log()
    found = ops.detect(logits, STILL, PRIORS, max_detections=4)
    assert_close(found.scores, floats([[0.8, 0.299, 0.2, 0]]))
    assert (found.indices.tolist(), found.labels.tolist()) == ([[0, 2, 1, -1]], [[1, 1, 2, -1]])
    assert_same(found.boxes[0, :3], PRIORS[[0, 2, 1]])
    best = ops.detect(logits, STILL, PRIORS, max_detections=4, best_class_only=True)
    assert best.indices.tolist() == [[0, 2, -1, -1]]  # background does not compete


def test_worked_example_with_sigmoid(ops):
    logits = floats([[[3, 1], [1, 4], [1 / 999, 1 / 4]]]).log()
    found = ops.detect(logits, STILL, PRIORS, activation="sigmoid", max_detections=4)
    assert_close(found.scores, floats([[0.8, 0.75, 0.2, 0]]))
    assert (found.indices.tolist(), found.labels.tolist()) == ([[1, 0, 2, -1]], [[1, 0, 1, -1]])


def test_clips_to_height_and_width_before_suppression(ops):
    priors = floats([[-50, -50, 8, 4], [0, 0, 90, 90]])
    head = floats([[[0, 2], [0, 1]]] * 2), torch.zeros(2, 2, 4), priors
    assert_same(ops.detect(*head).boxes[0, :2], priors)
    assert ops.detect(*head, image_size=(4, 9)).to_list()[0]["boxes"].tolist() == [[0, 0, 8, 4]]
    for sizes in (torch.tensor([[4, 9], [50, 70]]), floats([[4, 9], [50, 70]])):
        boxes = [image["boxes"].tolist() for image in ops.detect(*head, image_size=sizes).to_list()]
        assert boxes == [[[0, 0, 8, 4]], [[0, 0, 8, 4], [0, 0, 70, 50]]]


def test_each_image_may_have_its_own_priors(ops):
    logits, offsets, priors = workloads.trained_head(3, workloads.small_priors(), 5)
    priors = priors * floats([1, 2, 0.5])[:, None, None]
    together = ops.detect(logits, offsets, priors)
    for image in range(3):
        alone = ops.detect(logits[image, None], offsets[image, None], priors[image])
        assert_detections_close(type(together)(*(part[image, None] for part in together)), alone)


@activations
def test_a_score_equal_to_the_threshold_is_dropped(ops, activation):
    head = torch.zeros(1, 3, 2), STILL, PRIORS
    assert ops.detect(*head, activation=activation, score_threshold=0.5).counts == 0
    assert ops.detect(*head, activation=activation, score_threshold=0.4999999).counts > 0


@activations
def test_scores_that_saturate_are_tied(ops, activation):
    logits = floats([[[-50, 30], [-50, 40], [-50, 50]]])
    assert ops.detect(logits, STILL, PRIORS, activation=activation, max_detections=2).indices.tolist() == [[0, 2]]


@activations
@pytest.mark.parametrize("columns", [2, 21])
def test_values_that_are_not_finite(kernels, activation, columns):
    logits, offsets, priors = workloads.untrained_head(2, workloads.small_priors()[-150:], columns, spread=2)
    rng = workloads.seeded(0)
    for tensor in (logits, offsets):
        for value in (NAN, INF, -INF):
            tensor[torch.rand(tensor.shape, generator=rng) < 0.02] = value
    for options in [{}, {"image_size": (1, 1), "best_class_only": True}]:
        assert_equals_twin(kernels, logits, offsets, priors, activation=activation, **options)


@activations
@pytest.mark.parametrize("kind", workloads.HEAD_KINDS)
@pytest.mark.parametrize("selection", SELECTIONS)
def test_equals_twin_on_heads(kernels, activation, kind, selection):
    head = workloads.HEAD_KINDS[kind](2, workloads.small_priors(), 6)
    assert_equals_twin(kernels, *head, activation=activation, **SELECTIONS[selection])


@activations
@pytest.mark.parametrize("columns", [2, 3, 4, 5, 8, 9, 16, 17, 21, 32, 33, 81, 129, 1200])
def test_equals_twin_at_any_width(kernels, activation, columns):
    priors = workloads.small_priors()[-200 if columns > 100 else 0 :]
    head = workloads.trained_head(1, priors, columns)
    assert_equals_twin(kernels, *head, activation=activation, image_size=(1, 1), variances=(0.2, 0.1))


@pytest.mark.parametrize("kind", workloads.HEAD_KINDS)
def test_equals_twin_on_ssd300(kernels, kind):
    assert_equals_twin(kernels, *workloads.HEAD_KINDS[kind](1, workloads.ssd300_priors(), 11))


@pytest.mark.parametrize("shift", [-1000, 1000])
def test_softmax_survives_large_logits(kernels, shift):
    logits, offsets, priors = workloads.trained_head(1, workloads.small_priors(), 21)
    assert_equals_twin(kernels, logits + shift, offsets, priors)


@activations
@given(batch=batch_sizes, count=edge_sizes(257), columns=st.integers(2, 18), distinct=st.integers(1, 5), seed=seeds)
def test_repeated_rows_tie_exactly(kernels, activation, batch, count, columns, distinct, seed):
    logits, offsets, priors = workloads.untrained_head(batch, workloads.small_priors()[:count], columns, seed, spread=2)
    head = logits[:, torch.arange(count) % distinct], offsets, priors
    actual, expected = (module.detect(*head, activation=activation, top_k=30) for module in (kernels, reference))
    assert_same(actual[2:], expected[2:])


def test_agrees_with_torchvision(ops):
    head = workloads.trained_head(2, workloads.small_priors(), 21)
    assert_lists_close(ops.detect(*head, image_size=(1, 1)).to_list(), ssd_postprocess(*head, (1, 1)))


@pytest.mark.parametrize("name", ["bccd_ssd", "ultraface"])
def test_agrees_with_torchvision_on_real_heads(kernels, shared_data, name):
    head = workloads.recorded_head(shared_data, name)
    assert_lists_close(kernels.detect(*head, image_size=(1, 1)).to_list(), ssd_postprocess(*head, (1, 1)))


def test_equals_twin_on_a_real_head_full_of_ties(kernels, shared_data):
    head = workloads.recorded_head(shared_data, "mobilenet_coco")
    actual, expected = (module.detect(*head, activation="sigmoid") for module in (kernels, reference))
    assert_same(actual[2:], expected[2:])
    assert_close(actual[:2], expected[:2])
