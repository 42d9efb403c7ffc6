"""The benchmarks and their reports, on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).resolve().parents[2] / "dev/bench"


def run(script, *arguments):
    command = [sys.executable, BENCH / script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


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
    times = {"floor": 20, "llmc": 21, "llmc-128mib": 32, "compile": 20.5}
    common = {"bench": "head", "shape": "gpt2", "extra_mib": 100}
    out.write_text("\n".join(json.dumps(common | {"contender": n, "ms": times[n]}) for n in times))
    verdicts = run("report.py", out)
    assert "met    head llmc time / floor: gpt2 1.05 <= 1.06" in verdicts
    assert "MISSED head llmc-128mib time / floor: gpt2 1.6 > 1.5" in verdicts
    assert "MISSED head llmc speed / compile: gpt2 0.9762 < 1" in verdicts
    run("plot.py", out, picture)
    assert picture.read_text().count("<circle") == 6  # three marks, and their legend


def test_time_to_a_loss_is_judged_and_drawn(tmp_path):
    out, picture = tmp_path / "results.jsonl", tmp_path / "loss.svg"
    common = {"bench": "loss", "shape": "123m", "val_loss": 1.6}
    rows = [
        common | {"contender": name, "ms": 1e3 * s, "curve": [[s / 2, 4], [s, 1.5]]}
        for name, s in (("llmc-muon", 40), ("compile", 80))
    ]
    out.write_text("\n".join(map(json.dumps, rows)))
    assert "met    loss llmc-muon time / compile: 123m 0.5 <= 0.59" in run("report.py", out)
    run("plot.py", out, picture, "loss")
    assert 'points="130.0,0.0 260.0,260.0"' in picture.read_text()


def test_the_plot_widens_for_a_fifth_shape(tmp_path):
    out, picture = tmp_path / "results.jsonl", tmp_path / "head.svg"
    common = {"bench": "head", "ms": 1, "extra_mib": 100}
    rows = [common | {"shape": s, "contender": n} for s in "abcde" for n in ("floor", "llmc")]
    out.write_text("\n".join(map(json.dumps, rows)))
    run("plot.py", out, picture)
    assert 'viewBox="0 0 1118 328"' in picture.read_text()
