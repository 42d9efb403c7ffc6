"""The event files, as TensorBoard reads them."""

import json
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def check_against_metrics(run):
    # With no purging, a step that was written twice would show twice.
    events = EventAccumulator(str(run), {"scalars": 0}, purge_orphaned_data=False).Reload()
    assert events.file_version == 2
    wanted = {}
    for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        step, event = row.pop("step"), row.pop("event")
        for key, value in row.items():
            wanted.setdefault(f"{event}/{key}", []).append((step, pytest.approx(value, rel=1e-6)))
    found = {
        tag: [(scalar.step, scalar.value) for scalar in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }
    assert found == wanted
    return found


def go_back_to(run, step):
    for marker in run.glob("DONE_*"):
        if int(marker.name[5:]) > step:
            marker.unlink()
            shutil.rmtree(run / f"step_{marker.name[5:]}")


def test_each_step_is_there_once_after_resumes(train, tmp_path):
    run = tmp_path / "run"
    flags = "-x", 480, "-n", 120, "-v", 60, "-s", 0, "-y", 1, "--print-every", 480
    for step in 0, 360, 360, 240, 480:
        go_back_to(run, step)
        train(run, *flags)
        found = check_against_metrics(run)
        assert [step for step, _ in found["train/loss"]] == list(range(1, 481))
        assert [step for step, _ in found["validation/loss"]] == list(range(0, 481, 60))


def test_a_torn_record_is_dropped(train, tmp_path):
    run = tmp_path / "run"
    train(run, "-x", 3, "-v", 0, "-s", 0)
    (events,) = run.glob("events.*")
    whole = events.read_bytes()
    events.write_bytes(whole + whole[:21])
    train(run, "-x", 5, "-v", 0, "-s", 0, "-y", 1)
    assert events.read_bytes() == whole
    assert len(check_against_metrics(run)["train/loss"]) == 5
