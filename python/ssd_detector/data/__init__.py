"""Read PASCAL VOC, COCO and YOLO data as it is found on disk. Nothing here imports torch or writes a file."""

from ssd_detector.data.dataset import Dataset, Problem, Sample

__all__ = ["Dataset", "Problem", "Sample"]
