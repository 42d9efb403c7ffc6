"""The manual's examples and the benchmarks, on the CPU."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BENCH = ROOT / "dev/bench"


def run(script, *arguments):
    command = [sys.executable, BENCH / script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_manuals_examples():
    pytest.importorskip("transformers")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert names["weight"].grad.any() and names["out"].shape == (4, 128, 8, 64)


def test_the_benchmarks_run_on_tiny_shapes(tmp_path):
    pytest.importorskip("transformers")
    out = tmp_path / "results.jsonl"
    benches = ["head", "filter", "attention", "softmax", "patch"]
    run("run.py", *benches, "--device=cpu", "--rounds=1", "--only=floor,llmc*", f"--out={out}")
    rows = [json.loads(line) for line in out.read_text().splitlines()[1:]]
    assert {row["bench"] for row in rows} == set(benches)
    errors = [value for row in rows for key, value in row.items() if key.endswith("_error")]
    assert errors and all(error < 4e-3 for error in errors)


def test_verdicts_and_plot(tmp_path):
    out, picture = tmp_path / "results.jsonl", tmp_path / "head.svg"
    times = {"floor": 20, "llmc": 21, "llmc-lean": 32, "compile": 20.5}
    common = {"bench": "head", "shape": "gpt2", "extra_mib": 100}
    out.write_text("\n".join(json.dumps(common | {"contender": n, "ms": times[n]}) for n in times))
    verdicts = run("report.py", out)
    assert "met    head llmc time / floor: gpt2 1.05 <= 1.1" in verdicts
    assert "MISSED head llmc-lean time / floor: gpt2 1.6 > 1.55" in verdicts
    assert "MISSED head llmc speed / compile: gpt2 0.9762 < 1" in verdicts
    run("plot.py", out, picture)
    assert picture.read_text().count("<circle") == 6  # three marks, and their legend
