import re
from pathlib import Path

import torch

from ssd_detector import validate
from ssd_detector.model.weights import load_weights


def test_the_manuals_loop_learns_and_saves_a_model_that_the_commands_open(scenes, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    recipe = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[-1]
    recipe = recipe.replace('"DATA"', repr(str(scenes))).replace("input_size=", 'backbone="random", input_size=')
    monkeypatch.chdir(tmp_path)
    names = {"history": []}
    step = "optimizer.step(); history.append(losses.localization.item())"
    exec(recipe.replace("320", "96").replace("optimizer.step()", step), names)
    assert sum(names["history"][-10:]) < 0.8 * sum(names["history"][:10])
    torch.testing.assert_close(load_weights("model.safetensors").state_dict(), names["model"].state_dict())
    assert validate("model.safetensors", scenes).to_dict()["images"] == 5
