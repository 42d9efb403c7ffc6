"""The manual's examples, and those in examples/."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def test_the_manuals_examples():
    pytest.importorskip("transformers")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert names["weight"].grad.any() and names["out"].shape == (4, 128, 8, 64)


def test_the_grpo_example_learns():
    pytest.importorskip("transformers")
    rewards = runpy.run_path(str(ROOT / "examples/grpo.py"))["main"]()
    assert rewards[0] < 0.6 and rewards[-1] > 0.9
