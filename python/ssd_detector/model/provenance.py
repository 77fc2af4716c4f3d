"""Where a model's weights come from."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Provenance:
    """What a weights file records of its training."""

    epoch: int | None = None
    ap50: float | None = None  # on the validation split, if that epoch was scored
    ap: float | None = None
    trained_on: frozenset[str] = frozenset()  # the pictures' fingerprints, with those of earlier runs
    most_objects: int = 0  # in one training picture

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"trained_on": sorted(self.trained_on)}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Provenance":
        typed: dict[str, Any] = {
            "trained_on": frozenset(fields.get("trained_on", ())),
            "most_objects": int(fields.get("most_objects", 0)),
        }
        return cls(**fields | typed)
