"""The folder that takes a report and its pictures."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from ssd_detector.analysis.diagnosis import Report
from ssd_detector.atomic import write_atomically
from ssd_detector.data.images import has_drawn_comment
from ssd_detector.errors import UserError


def claim_folder(out: str | Path, report_name: str, report_keys: set[str], pictures: Iterable[str]) -> Path:
    """Create the folder before the long work, unless that would replace a file that an earlier report did not write.

    Args:
        report_keys: keys by which an earlier report of this kind is known.
    """
    folder = Path(out).expanduser()
    earlier = _read_keys(folder / report_name)
    ours = {report_name: earlier >= report_keys}
    # A report from version 0.1.0 has no list of pictures, and they carry no mark.
    unmarked = ours[report_name] and "pictures" not in earlier
    ours |= {name: unmarked or has_drawn_comment(folder / name) for name in pictures}
    for name, replaceable in ours.items():
        if os.path.lexists(folder / name) and not replaceable:
            raise UserError(f"{folder / name} exists and is not from an earlier report; move it, or name another --out")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_report(path: Path, report: Report, pictures: Iterable[str]) -> None:
    write_atomically(path, json.dumps(report | {"pictures": list(pictures)}).encode())


def _read_keys(path: Path) -> set[str]:
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError:
        return set()
    return set(content) if isinstance(content, dict) else set()
