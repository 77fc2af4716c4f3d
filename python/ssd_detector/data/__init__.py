"""Read PASCAL VOC, COCO and YOLO data as it is found on disk. Nothing here imports torch or writes a file."""

from ssd_detector.data.dataset import Dataset, Problem, Sample, print_problems
from ssd_detector.data.loading import Data, check, load_dataset, load_split, training_splits
from ssd_detector.data.options import DataOptions

__all__ = [
    "Data",
    "DataOptions",
    "Dataset",
    "Problem",
    "Sample",
    "check",
    "load_dataset",
    "load_split",
    "print_problems",
    "training_splits",
]
