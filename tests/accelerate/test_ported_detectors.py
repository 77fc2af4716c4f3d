"""The recipes for other people's detectors, against loops that follow each one's rules."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert, box_iou, complete_box_iou, nms, sigmoid_focal_loss

from benchmarks import workloads
from benchmarks.recipes import recipe, yolo_output
from tests.accelerate.models import assert_same
from tests.ops.by_the_book_aligned import aligned_by_the_book

# Whole pixels, so that IoUs tie and land on thresholds.
PRIORS = workloads.grid_priors([8, 4], [8, 16], [12, 24, 48], [4, 6]).round()
CLASSES = 4


def scene(columns, counts=(14, 0, 3), seed=0):
    """Logits, offsets, and boxes and labels from 0. Some boxes are tiny, and the first two share their best prior."""
    torch.manual_seed(seed)
    corners = [torch.randint(0, 40, (count, 2)) for count in counts]
    boxes = [torch.cat([corner, corner + torch.randint(2, 25, corner.shape)], 1).float() for corner in corners]
    boxes[0][:2] = PRIORS[100] + torch.tensor([[0, 0, -1, 0], [4, 4, -4, -4]])
    labels = [torch.randint(CLASSES, (count,)) for count in counts]
    shape = len(counts), len(PRIORS)
    return torch.randn(*shape, columns) * 2 - 1, torch.randn(*shape, 4) * 0.3, boxes, labels


def by_threshold(iou, is_positive):
    best, box = iou.max(0) if len(iou) else (torch.zeros(iou.shape[1]), 0)
    return torch.where(is_positive(best), box, -1), best


def offsets_of(boxes, priors, variances=(1, 1)):
    (centre, size), (prior_centre, prior_size) = (box_convert(b, "xyxy", "cxcywh").split(2, 1) for b in (boxes, priors))
    return torch.cat([(centre - prior_centre) / prior_size / variances[0], (size / prior_size).log() / variances[1]], 1)


def boxes_of(offsets, variances=(1, 1)):
    centre, size = box_convert(PRIORS, "xyxy", "cxcywh").split(2, 1)
    return workloads.corners(
        centre + offsets[:, :2] * variances[0] * size, size * (offsets[:, 2:] * variances[1]).exp()
    )


def multibox_sums(logits, offsets, boxes, labels, matches, ratio):
    positive, target = matches >= 0, torch.zeros_like(matches)
    target[positive] = labels[matches[positive]]
    entropy = F.cross_entropy(logits, target, reduction="none")
    hardest = entropy[~positive].sort(descending=True).values[: ratio * positive.sum()]
    wanted = offsets_of(boxes[matches[positive]], PRIORS[positive], (0.1, 0.2))
    return F.smooth_l1_loss(offsets[positive], wanted, reduction="sum"), entropy[positive].sum() + hardest.sum()


def targets_of(logits, labels, matches):
    targets = torch.zeros_like(logits)
    targets[matches >= 0, labels[matches[matches >= 0]]] = 1
    return targets


def hard_nms(boxes, scores, iou_threshold):
    kept = nms(boxes, scores, iou_threshold)
    return zip(kept.tolist(), scores[kept].tolist(), strict=True)


def soft_nms(boxes, scores, iou_threshold):
    iou, scores = box_iou(boxes, boxes).nan_to_num(0), scores.clone()  # clipping empties some boxes
    while scores.max() > 0.001:
        best = int(scores.argmax())
        yield best, scores[best].item()
        scores *= (-(iou[best] ** 2) / 0.5).exp()
        scores[best] = 0


def class_by_class(boxes, scores, score_threshold, iou_threshold, limit, top_k=None, suppress=hard_nms):
    rows = []
    for label, column in enumerate(scores.T):
        candidates = column.argsort(descending=True)[: int((column > score_threshold).sum())][:top_k]
        kept = suppress(boxes[candidates], column[candidates], iou_threshold)
        rows += [(-score, int(candidates[place]), label) for place, score in kept]
    scores, priors, labels = map(torch.tensor, zip(*sorted(rows)[:limit], strict=True))
    return {"boxes": boxes[priors], "scores": -scores, "labels": labels}


def test_nvidia():
    ours = recipe("NVIDIA's SSD")
    logits, offsets, boxes, labels = scene(CLASSES + 1)
    boxes[2][0] = PRIORS[0] + torch.tensor([0, 0, 12, 0])  # IoU 0.5, which is too little
    labels, total = [image + 1 for image in labels], 0
    for image, truth in enumerate(boxes):
        iou = box_iou(truth, PRIORS)
        matches, _ = by_threshold(iou, lambda best: best > 0.5)
        for box, row in enumerate(iou):
            matches[row.argmax()] = box
        sums = multibox_sums(logits[image], offsets[image], truth, labels[image], matches, 3)
        total += sum(sums) / (matches >= 0).sum().clamp(min=1)
    assert_same(ours.loss(offsets.mT, logits.mT, PRIORS, boxes, labels), total / len(boxes))

    scores = logits[0].softmax(1) * (torch.arange(CLASSES + 1) > 0)
    expected = class_by_class(boxes_of(offsets[0], (0.1, 0.2)), scores, 0.05, 0.5, 200, top_k=200)
    assert_same(ours.detect(offsets.mT, logits.mT, PRIORS).to_list()[0], expected)


def test_retinaface():
    logits, offsets, boxes, labels = scene(2, counts=(8, 1, 3))
    landmarks, priors = torch.randn(3, len(PRIORS), 10), box_convert(PRIORS, "xyxy", "cxcywh")
    targets = [
        torch.cat([b, torch.rand(len(b), 10) * 64, n[:, None] % 2 * 2 - 1], 1)
        for b, n in zip(boxes, labels, strict=True)
    ]
    sums, counts = torch.zeros(3), torch.zeros(3)
    for image, truth in enumerate(boxes):
        iou = box_iou(truth, PRIORS)
        matches, _ = by_threshold(iou, lambda best: best >= 0.35)
        matches[iou.argmax(1)[iou.amax(1) >= 0.2]] = 0
        for box, prior in enumerate(iou.argmax(1)):
            matches[prior] = box if matches[prior] >= 0 else -1
        sums[:2] += torch.stack(multibox_sums(logits[image], offsets[image], truth, labels[image] * 0 + 1, matches, 7))
        for prior in (matches >= 0).nonzero()[:, 0]:
            face = targets[image][matches[prior]]
            wanted = (face[4:14].view(5, 2) - priors[prior, :2]) / priors[prior, 2:] * 10
            sums[2] += F.smooth_l1_loss(landmarks[image, prior], wanted.flatten(), reduction="sum") * (face[14] > 0)
            counts += torch.tensor([1, 1, face[14] > 0])
    assert 0 < counts[2] < counts[0]
    assert_same(torch.stack(recipe("RetinaFace").loss(offsets, logits, landmarks, priors, targets)), sums / counts)


def max_iou_assignment(boxes, valid, positive, negative, least):
    iou = box_iou(boxes, PRIORS) * valid
    matches, best = by_threshold(iou, lambda best: best >= positive)
    matches[(best >= negative) & (best < positive)] = -2
    for box, row in enumerate(iou):
        if row.max() >= least:
            matches[row == row.max()] = box
    return matches.masked_fill(~valid, -2)


def test_mmdetection():
    ours = recipe("mmdetection's RPN and RetinaNet")
    logits, offsets, boxes, labels = scene(CLASSES)
    valid = PRIORS[:, 0] < torch.tensor([[40], [30], [64]])
    expected = [max_iou_assignment(*image, 0.7, 0.3, 0.3) for image in zip(boxes, valid, strict=True)]
    assert_same(list(ours.assign(PRIORS, valid, boxes, ours.RPN)), expected)

    sums, count = torch.zeros(2), 0
    for image, truth in enumerate(boxes):
        matches = max_iou_assignment(truth, valid[image], 0.5, 0.4, 0)
        positive = matches >= 0
        sums[0] += sigmoid_focal_loss(logits[image], targets_of(logits[image], labels[image], matches))[
            matches != -2
        ].sum()
        sums[1] += (offsets[image, positive] - offsets_of(truth[matches[positive]], PRIORS[positive])).abs().sum()
        count += max(1, positive.sum())
    assert_same(torch.stack(ours.retinanet_loss(logits, offsets, PRIORS, valid, boxes, labels)), sums / count)


def y_first(boxes):
    return boxes[..., [1, 0, 3, 2]]


def test_efficientdet_loss():
    logits, offsets, boxes, labels = scene(CLASSES)
    sums, count = torch.zeros(2), 1
    for image, truth in enumerate(boxes):
        iou = box_iou(truth, PRIORS)
        matches, _ = by_threshold(iou, lambda best: best >= 0.5)
        for box in reversed(range(len(truth))):
            matches[iou[box].argmax()] = box
        positive = matches >= 0
        wanted = offsets_of(truth[matches[positive]], PRIORS[positive])
        sums[0] += sigmoid_focal_loss(logits[image], targets_of(logits[image], labels[image], matches), gamma=1.5).sum()
        sums[1] += F.huber_loss(offsets[image, positive], wanted, "none", 0.1)[wanted != 0].sum() / 4
        count += positive.sum()
    boxes, labels = y_first(pad_sequence(boxes, True, -1)), pad_sequence([image + 1.0 for image in labels], True, -1)
    actual = recipe("EfficientDet").loss(logits, y_first(offsets), y_first(PRIORS), boxes, labels)
    assert_same(torch.stack(actual), sums / count)


@pytest.mark.parametrize("suppress", [hard_nms, soft_nms])
def test_efficientdet_detections(suppress):
    logits, offsets, _, _ = scene(CLASSES)
    boxes = boxes_of(offsets[0]).clamp(min=0).minimum(torch.tensor([64, 60, 64, 60]))
    found = recipe("EfficientDet").detect(logits, y_first(offsets), y_first(PRIORS), 60, 64, soft=suppress is soft_nms)
    assert_same(found.to_list()[0], class_by_class(boxes, logits[0].sigmoid(), 0, 0.5, 100, suppress=suppress))


def test_yolo_training():
    logits, offsets, boxes, labels = scene(CLASSES)
    boxes, labels = pad_sequence(boxes, True), pad_sequence(labels, True)
    points, predicted = (PRIORS[:, :2] + PRIORS[:, 2:]) / 2, torch.stack([boxes_of(image) for image in offsets])
    matches, quality = aligned_by_the_book(
        logits.sigmoid(), predicted, points, boxes, labels, min_size=16, iou=lambda a, b: complete_box_iou(a, b).relu()
    )
    targets = torch.stack(list(map(targets_of, logits, labels, matches))) * quality[..., None]
    loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / targets.sum()
    image, _ = positives = (matches >= 0).nonzero(as_tuple=True)
    assert_same(
        recipe("YOLO's training targets and BCE").loss(logits, predicted, points, boxes, labels),
        (loss, positives, boxes[image, matches[positives]], quality[positives]),
    )


def test_yolo_validation_keeps_a_second_class():
    output = yolo_output(1, classes=5, points=1100)
    output[:, 4:] = output[:, 4:].maximum(0.4 * output[:, 4:].roll(1, 1))
    found = recipe("YOLO-style output").postprocess_for_validation(output)
    boxes = box_convert(output[0, :4].T, "cxcywh", "xyxy")
    assert_same(found.to_list()[0], class_by_class(boxes, output[0, 4:].T, 0.001, 0.7, 300))
    assert len(found.indices[0, : found.counts[0]].unique()) < found.counts[0]


def test_the_example_of_the_dense_ops():
    logits, offsets, boxes, labels = scene(CLASSES)
    example = recipe("Dense detectors: `focal_loss` and `match_aligned`", "dense.md").classification_loss
    predicted = torch.stack([boxes_of(image) for image in offsets])
    example(logits.requires_grad_(), predicted, (PRIORS[:, :2] + PRIORS[:, 2:]) / 2, boxes, labels).backward()
    assert logits.grad.min() < 0 < logits.grad.max()
