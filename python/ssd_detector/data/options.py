"""The options of every command that reads data."""

from dataclasses import dataclass, fields
from typing import Literal, get_args

from ssd_detector.errors import UserError


@dataclass(frozen=True)
class DataOptions:
    """How to read the data. The last four settle what a file leaves open, and an error names the one that is needed."""

    classes: tuple[str, ...] | None = None
    """Use only these classes, in this order. Objects of other classes become background."""
    data_format: Literal["voc", "coco", "yolo"] | None = None
    """The labels to read from a folder that has several kinds."""
    drawn_on: Literal["upright", "stored"] | None = None
    """Whether boxes were drawn on the picture as its EXIF orientation turns it, or on the pixels as they are stored."""
    wrong_size: Literal["rescale", "ignore"] | None = None
    """Where an annotation records another size than its picture has: scale the boxes, or use them as they are."""
    long_rows: Literal["polygons", "boxes"] | None = None
    """Whether a long YOLO row is a polygon, or a box followed by other numbers such as keypoints."""

    def __post_init__(self) -> None:
        if self.classes is not None:
            names = (self.classes,) if isinstance(self.classes, str) else tuple(self.classes)
            object.__setattr__(self, "classes", names)
        for option in fields(self)[1:]:
            value, choices = getattr(self, option.name), get_args(get_args(option.type)[0])
            if value is not None and value not in choices:
                raise UserError(f"{option.name} must be {' or '.join(choices)}, got {value!r}")
