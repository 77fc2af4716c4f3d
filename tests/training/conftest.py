import pytest

from ssd_detector.tools.scenes import write_scenes
from ssd_detector.training.loop import train
from tests.training.tiny import TINY


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), {"train": 10, "val": 5})


@pytest.fixture(scope="session")
def finished(scenes, tmp_path_factory):
    """An unbroken run with the tiny settings. Tests must not change it."""
    return train(scenes, tmp_path_factory.mktemp("run"), **TINY)
