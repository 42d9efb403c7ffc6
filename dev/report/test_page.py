"""The page of `llmc report`, as Chromium lays it out. SCREENSHOTS names a folder for pictures."""

import html
import json
import math
import os
import random
import re
import subprocess
from pathlib import Path

import pytest

WIDTHS = {"desktop": 1200, "phone": 375}
MARKUP = "<b id=planted onclick='x()'>&amp;\"<script>"

# Holds the page at each width, and leaves what it finds there in an attribute.
FRAMES = """<meta charset=utf-8><body style="margin:0;background:gray;white-space:nowrap">%s<script>
function inspect(frame) {
  const page = frame.contentDocument, all = query => [...page.querySelectorAll(query)];
  frame.height = page.documentElement.scrollHeight;
  const curves = all('figure').map(figure => {
    const box = figure.querySelector('.line').getBBox();
    return [figure.id, {left: box.x, right: box.x + box.width, height: box.height}];
  });
  return {
    overflow: page.documentElement.scrollWidth - frame.clientWidth,
    foreign: all('script, [src], [href], #planted').length,
    title: page.title, text: page.body.innerText, curves: Object.fromEntries(curves),
    samples: all('#samples pre').map(pre => pre.textContent),
    loss_ticks: all('#loss .y').map(tick => tick.textContent),
  };
}
onload = () => document.body.dataset.found =
  JSON.stringify([...document.querySelectorAll('iframe')].map(inspect));
</script>"""


@pytest.fixture
def view(llmc, tmp_path, request):
    def lay_out(*runs):
        llmc("report", *runs, "--out", "page.html")
        frames = "".join(
            f'<iframe src=page.html scrolling=no width={width} style="border:0;margin-right:20px;'
            f'vertical-align:top"></iframe>'
            for width in WIDTHS.values()
        )
        (tmp_path / "frames.html").write_text(FRAMES % frames)
        pictures = Path(os.environ.get("SCREENSHOTS", tmp_path))
        pictures.mkdir(parents=True, exist_ok=True)
        command = [
            os.environ.get("CHROMIUM", "chromium"),
            "--headless",
            "--no-sandbox",  # which root cannot have
            "--disable-gpu",
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--allow-file-access-from-files",
            "--hide-scrollbars",
            f"--user-data-dir={tmp_path / 'profile'}",
            f"--window-size={sum(WIDTHS.values()) + 20},2300",
            f"--screenshot={pictures / request.node.name}.png",
            "--dump-dom",
            (tmp_path / "frames.html").as_uri(),
        ]
        dom = subprocess.run(
            command, check=True, capture_output=True, text=True, timeout=120
        ).stdout
        desktop, phone = json.loads(html.unescape(re.findall(r'data-found="([^"]*)"', dom)[0]))
        assert desktop["overflow"] <= 0 and phone["overflow"] <= 0
        assert desktop["foreign"] == 0
        return desktop

    return lay_out


def test_a_short_run(train, view, tmp_path):
    train("run", "-x", 300, "-l", 3e-3, "-u", 20, "-q", 0.1, "-v", 50, "-s", 100)
    page = view("run")
    assert list(page["curves"]) == ["loss", "learning-rate", "gradient-norm", "throughput"]
    for curve in page["curves"].values():
        assert curve["left"] < 5 and curve["right"] > 995 and curve["height"] > 0
    for words in "Finished: 300 steps", "Optimizer moments", "whole logits", "training.md":
        assert words in page["text"]
    assert len(page["samples"]) == 3


def test_runs_side_by_side(train, view):
    flags = ["-l", 3e-3, "-u", 20, "-q", 0.1, "-v", 25, "-s", 0]
    train("adamw", "-x", 150, *flags)
    train(MARKUP, "-x", 100, "--optimizer", "muon", *flags)
    page = view("adamw", MARKUP)
    kinds = ("Training", "Validation")
    assert list(page["curves"]) == [f"{k}-by-{x}" for x in ("tokens", "seconds") for k in kinds]
    assert page["curves"]["Training-by-tokens"]["right"] > 995
    assert MARKUP in page["text"] and "--optimizer=muon" in page["text"]


def test_markup_stays_text(train, view, tmp_path):
    data = tmp_path / f"{MARKUP}{'long' * 40}.txt"
    data.write_text("some text " * 200)
    train(MARKUP, "-x", 1, "-s", 0, data=data)
    sample = f"\n</pre></details>{MARKUP}</script><img src=x>\u00e9\U0001f600" + "w" * 500
    (tmp_path / MARKUP / "samples.jsonl").write_text(json.dumps({"step": 1, "text": sample}) + "\n")
    page = view(MARKUP)
    assert page["title"] == MARKUP and page["samples"] == [sample]
    assert data.name in page["text"]


def test_a_million_steps(llmc, view, tmp_path):
    noise = random.Random(1)
    steps, spike = 1_000_000, 612_345
    (tmp_path / "run").mkdir()
    with open(tmp_path / "run/metrics.jsonl", "w") as log:
        for step in range(1, steps + 1):
            trend = 2.8 + 8 / (1 + step / 300) ** 0.5
            loss = 4.9 if step == spike else trend + 0.2 * noise.random()
            log.write(
                f'{{"step": {step}, "event": "train", "tokens": {step << 19}, "loss": {loss:.5f}, '
                f'"gradient_norm": {0.1 * trend / (0.2 + noise.random()):.4f}, "learning_rate": '
                f'{3e-4 * (1 + math.cos(3 * step / steps)):.4g}, "seconds": 0.81}}\n'
            )
            if step % 25_000 == 0:
                log.write(f'{{"step": {step}, "event": "validation", "loss": {trend + 0.15}}}\n')
    page = view("run")
    assert (tmp_path / "page.html").stat().st_size < 200_000
    assert "1,000,000 steps" in page["text"] and "647k" in page["text"]
    assert page["loss_ticks"][-1] == "5"  # the one spike is on the scale, and the start is not


def test_a_log_of_llm_c(view, tmp_path):
    lines = []
    for step in range(1000):
        if step % 250 == 0:
            lines += [
                f"s:{step} tel:{11 - step**0.28:.4f}",
                f"s:{step} eval:{0.25 + step / 3e4:.4f}",
            ]
        lines.append(f"s:{step} trl:{11 - step**0.28:.4f} lr:0.000600 norm:{99 / (1 + step):.2f}")
    (tmp_path / "main.log").write_text("\n".join(lines) + "\n")
    page = view("main.log")
    assert list(page["curves"]) == ["loss", "learning-rate", "gradient-norm", "hellaswag"]
    assert "1,000 steps" in page["text"]


def test_what_the_head_saved(train, view, tmp_path):
    train("run", "--vocab-size", 32000, "-t", 256, "--head-workspace", 8, "-x", 2, "-v", 0, "-s", 0)
    memory = json.loads((tmp_path / "run/run.json").read_text())["memory"]
    saved = (memory["total_with_full_head_bytes"] - memory["total_bytes"]) / 2**20
    assert f"The fused head saved {saved:.1f} MiB" in view("run")["text"]
