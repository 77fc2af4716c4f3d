import os
from importlib import metadata

import pytest
import torch

from benchmarks import report

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
LIBRARIES = ("torch", "torchvision", "openvino", "lsnms", "powerboxes", "nvidia-dali-cuda120", "nvidia-dali-cuda130")


def pytest_configure(config):
    config.addinivalue_line("markers", "hard: an input chosen to find a cliff")
    config.addinivalue_line("markers", "headline: one typical cell of each main op")
    config.option.benchmark_quiet = True  # the summary below replaces a table per cell


def pytest_benchmark_update_machine_info(machine_info):
    versions = {name: found.version for name in LIBRARIES for found in metadata.distributions(name=name)}
    machine_info["node"] = ""  # results get shared
    machine_info["ssd_ext"] = {
        "threads": torch.get_num_threads(),
        "isa": os.environ.get("SSD_EXT_ISA"),
        "gpu": torch.cuda.get_device_name() if "cuda" in DEVICES else None,
        "versions": versions,
    }


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    done = [benchmark.as_dict(include_data=False) for benchmark in config._benchmarksession.benchmarks if benchmark]
    for row in report.rows_of(done):
        terminalreporter.write_line(row.as_line())
