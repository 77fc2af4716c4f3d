"""Read PASCAL VOC, COCO and YOLO data as it is found on disk. Nothing here imports torch or writes a file."""

from ssd_detector.data.dataset import Dataset, Problem, Sample, print_problems
from ssd_detector.data.loading import check, load_dataset, load_split, training_splits

__all__ = ["Dataset", "Problem", "Sample", "check", "load_dataset", "load_split", "print_problems", "training_splits"]
