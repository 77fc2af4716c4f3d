import re
from pathlib import Path


def test_the_example_runs():
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    names = {}
    exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], names)
    assert names["logits"].grad.any()
    assert names["detections"][0]["boxes"].shape == (200, 4)
