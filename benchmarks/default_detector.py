"""Train the default detector as ``ssd train DATA`` would, and report its accuracy and how long that took.

Run ``python -m benchmarks.default_detector DATA`` on a GPU and on a CPU to compare the two.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import ssd_detector
from ssd_detector.data import load_dataset
from ssd_detector.hardware import choose_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--backbone", help="the default backbone's weights as a file, or random")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--input-size", type=int)
    options = parser.parse_args()
    settings = {"backbone_weights": options.backbone, "epochs": options.epochs, "input_size": options.input_size}
    split = "test" if "test" in load_dataset(options.data).splits else None
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run = ssd_detector.train(options.data, Path(folder) / "run", **settings)
        seconds = time.perf_counter() - start
        scores = ssd_detector.validate(run.best, options.data, split=split)
    results = {"device": str(choose_device()), "data": options.data.name, "split": split or "val"}
    results |= {"epochs": len(run.history), "seconds": round(seconds), "ap50": scores.ap50, "ap": scores.ap}
    print(json.dumps(results))
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
