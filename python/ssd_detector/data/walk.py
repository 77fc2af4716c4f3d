"""The one way in which a folder is searched, for data sets and for prediction."""

import os
from collections import deque
from typing import NamedTuple

from ssd_detector.errors import UserError

MAX_FILES = 5_000_000
# A drawing's name carries this before its suffix, so that it can neither replace an original nor be taken for one.
DRAWN_MARK = ".detections"
# What archivers, file servers and notebooks add. They hold files named like the real ones.
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN", "System Volume Information"}


class Walk(NamedTuple):
    """The paths under a folder. Each starts with the folder as it was given."""

    files: list[str]  # regular files, sorted
    folders: list[str]  # those that were entered
    drawings: list[str]  # files whose name has DRAWN_MARK
    unreadable: dict[str, str]  # the reason for each dangling link, pipe or closed folder
    aliases: dict[str, str]  # for each further name of a folder, the name under which it was walked


def walk(root: str) -> Walk:
    """List the visible files under a folder. Links are followed, but no folder is entered twice or from below."""
    found = Walk([], [], [], {}, {})
    real_root = os.path.realpath(root)
    entered: dict[str, str] = {}
    pending = deque([root])
    while pending:
        folder = pending.popleft()
        real = os.path.realpath(folder)
        if real in entered or (real_root.startswith(os.path.join(real, "")) and real != real_root):
            found.aliases[folder] = entered.get(real, real)
            continue
        entered[real] = folder
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            found.unreadable[folder] = f"cannot list the folder ({error.strerror})"
            continue
        for entry in entries:
            if entry.name[0] == "." or entry.name in _SYSTEM_FOLDERS:
                continue
            try:
                if entry.is_file():
                    (found.drawings if is_drawing(entry.name) else found.files).append(entry.path)
                elif entry.is_dir():  # links wait, so that a folder goes by its own name where it has one
                    (pending.append if entry.is_symlink() else pending.appendleft)(entry.path)
                else:
                    entry.stat()
                    found.unreadable[entry.path] = "is not a regular file"
            except OSError:
                found.unreadable[entry.path] = "is a link that leads nowhere"
        if len(found.files) + len(entered) > MAX_FILES:
            raise UserError(f"{root} holds over {MAX_FILES:,} files; name a folder within it")
    found.files.sort()
    found.folders.extend(entered.values())
    return found


def is_drawing(name: str) -> bool:
    return name.rpartition(".")[0].lower().endswith(DRAWN_MARK)
