"""The manual's examples, on the CPU."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def test_the_manuals_examples():
    pytest.importorskip("transformers")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert names["weight"].grad.any() and names["out"].shape == (4, 128, 8, 64)
