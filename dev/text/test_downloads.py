# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs
"""The download scripts against a mock of the hub on loopback: make test-downloads."""

import hashlib
import json
import os
import re
import signal
import struct
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parents[2]
NAME, COMMIT = "someone/tiny", "0123456789" * 4
MODEL = {
    name: (ROOT / "dev/reference/checkpoints/llama" / name).read_bytes()
    for name in ("config.json", "model.safetensors")
}
SHARD = struct.pack("<3i1012x", 20240520, 1, 3000) + struct.pack("<3000H", *range(3000))
HELLASWAG = struct.pack("<4i1008x", 20240522, 1, 0, 0)


def describe(name, body):
    blob = hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()
    if not name.endswith(".safetensors"):
        return {"rfilename": name, "blobId": blob, "size": len(body)}
    lfs = {"sha256": hashlib.sha256(body).hexdigest(), "size": len(body), "pointerSize": 131}
    return {"rfilename": name, "blobId": "f" * 40, "size": len(body), "lfs": lfs}


class Handler(BaseHTTPRequestHandler):
    """Redirects to its storage, as the hub does. Each request for a large file takes a trouble."""

    def answer(self, status, body=b"", headers=(), sent=None):
        self.send_response(status)
        for header in [("Content-Length", len(body)), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body[:sent])

    def do_GET(self):
        hub = self.server
        name = re.sub(rf"^/storage/|.*/{COMMIT}/|.*/", "", self.path, count=1)
        body = hub.files.get(name, HELLASWAG if name.startswith("hellaswag") else hub.shard)
        if self.headers["Authorization"] != (hub.token and f"Bearer {hub.token}"):
            self.answer(401)
        elif self.path == f"/api/models/{NAME}/revision/main?blobs=true":
            siblings = [describe(*file) for file in hub.files.items()]
            self.answer(200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        elif self.path.startswith((f"/{NAME}/resolve/{COMMIT}/", "/datasets/")):
            linked = ("X-Linked-ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.answer(302, headers=[("Location", f"/storage/{name}"), linked])
        elif self.path.startswith("/storage/"):
            self.send_file(name, body)
        else:
            self.answer(404)

    def send_file(self, name, body):
        hub = self.server
        trouble = hub.troubles.pop(0) if hub.troubles and len(body) > 4000 else None
        first = 0 if trouble == "no ranges" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        hub.requests.append((name, first))
        if trouble == "corrupt":
            body = body[:-1] + bytes([body[-1] ^ 1])
        if isinstance(trouble, int) or first >= len(body):
            self.answer(trouble or 416, headers=[("RateLimit", '"resolvers";r=0;t=217')])
            return
        span = ("Content-Range", f"bytes {first}-{len(body) - 1}/{len(body)}")
        sent = 1500 if trouble in ("drop", "pause") else None
        self.answer(206 if first else 200, body[first:], [span] if first else [], sent)
        if trouble == "pause":
            hub.paused.set()
            hub.resumed.wait(20)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.shard, self.token = dict(MODEL), SHARD, None
        self.requests, self.troubles = [], []
        self.paused, self.resumed = threading.Event(), threading.Event()
        self.home, self.out = home, home / "my files"
        (home / "sleep").write_text('#!/bin/sh\necho "$1" >>"$HOME/slept"\n')
        (home / "sleep").chmod(0o755)
        self.environment = {
            "PATH": f"{home}:{os.environ['PATH']}",
            "HOME": str(home),
            "HF_HUB_CACHE": str(self.out),
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
        }

    def start(self, *command):
        return subprocess.Popen(
            command, cwd=ROOT, env=self.environment, stderr=subprocess.PIPE, text=True
        )

    def run(self, *command, status=0):
        with self.start(*command) as process:
            said = process.communicate(timeout=30)[1]
        assert process.returncode == status, said
        return said

    def found(self):
        return {path.name: path.read_bytes() for path in self.out.rglob("*") if path.is_file()}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.resumed.set()
        server.shutdown()


MODEL_SCRIPT, DATA_SCRIPT = "data/download_model.sh", "data/download_dataset.sh"
CACHED = MODEL | {"main": COMMIT.encode()}


@pytest.fixture(params=["model", "data"])
def job(hub, request):
    """A command, the first large file that it fetches, and all that it should leave."""
    if request.param == "model":
        return [MODEL_SCRIPT, NAME], "model.safetensors", CACHED
    files = dict.fromkeys(["tiny_shakespeare_train.bin", "tiny_shakespeare_val.bin"], SHARD)
    return [DATA_SCRIPT, "tinyshakespeare", "--out", hub.out], next(iter(files)), files


# ---- Both scripts


@pytest.mark.parametrize(
    ("troubles", "starts"),
    [
        (["drop", 503, "drop"], [0, 1500, 1500, 3000]),
        (["drop", "no ranges"], [0, 0, 0]),
        (["corrupt"], [0, 0]),
    ],
)
def test_trouble_is_overcome(hub, job, troubles, starts):
    command, large, wanted = job
    hub.troubles = list(troubles)
    hub.run(*command)
    assert hub.found() == wanted
    assert [first for name, first in hub.requests if name == large] == starts


def test_a_rate_limit_is_waited_out(hub, job):
    command, _, wanted = job
    hub.troubles = [429]
    assert "rate limit" in hub.run(*command)
    assert (hub.home / "slept").read_text() == "218\n"
    assert hub.found() == wanted


@pytest.mark.parametrize(
    ("trouble", "words"),
    [("corrupt", "hash"), (404, "refused (404)"), (503, "run this again"), (429, "does not lift")],
)
def test_lasting_trouble_leaves_no_wrong_file(hub, job, trouble, words):
    command, large, _ = job
    hub.troubles = [trouble] * 20
    last_line = hub.run(*command, status=1).splitlines()[-1]
    assert words in last_line
    assert large in last_line
    assert set(hub.found()) <= {"config.json"}


def test_a_signal_leaves_nothing_half_done(hub, job):
    command, large, wanted = job
    hub.troubles = ["pause"]
    with hub.start(*command) as process:
        assert hub.paused.wait(20)
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=10)  # which also waits for curl to end
    assert set(hub.found()) <= {"config.json", f".{large}.part"}
    hub.run(*command)
    assert hub.found() == wanted


def test_a_second_copy_waits(hub, job):
    command, large, wanted = job
    hub.troubles = ["pause"]
    with hub.start(*command) as first:
        assert hub.paused.wait(20)
        with hub.start(*command) as second:
            assert "waiting for another download" in second.stderr.readline()
            hub.resumed.set()
            assert (first.wait(20), second.wait(20)) == (0, 0)
    assert hub.found() == wanted
    assert [start for name, start in hub.requests if name == large] == [0, 1500]


def test_tokens(hub, job):
    command, _, wanted = job
    hub.token = "made-up"
    assert "hf auth login" in hub.run(*command, status=1)
    stored = hub.home / ".cache/huggingface/token"
    stored.parent.mkdir(parents=True)
    stored.write_text("made-up\r\n")
    hub.run(*command)
    for hub.token, hub.environment["HF_TOKEN"] in [("other", "other"), (None, "expired")]:
        next(hub.out.rglob(job[1])).unlink()
        hub.run(*command)
        assert hub.found() == wanted


# ---- Models


def test_the_command_in_the_message_makes_the_name_work(hub):
    convert = ["bin/llmc", "convert", NAME, hub.home / "converted"]
    assert f"{MODEL_SCRIPT} {NAME}" in hub.run(*convert, status=1)
    hub.files |= dict.fromkeys(["pytorch_model.bin", "onnx/config.json", "../config.json"], b"no")
    hub.troubles = ["drop", *[503] * 5]
    hub.run(MODEL_SCRIPT, NAME, status=1)
    assert MODEL_SCRIPT in hub.run(*convert, status=1)
    hub.run(MODEL_SCRIPT, NAME)
    assert hub.requests[-1] == ("model.safetensors", 1500)
    assert hub.found() == CACHED
    hub.run(*convert)
    assert snapshot_download(NAME, cache_dir=hub.out, local_files_only=True)


def test_named_templates_come_too(hub):
    hub.files["additional_chat_templates/tool_use.jinja"] = b"tools"
    hub.files["additional_chat_templates/../up.jinja"] = b"no"
    hub.run(MODEL_SCRIPT, NAME)
    assert hub.found() == CACHED | {"tool_use.jinja": b"tools"}
    assert next(hub.out.rglob("tool_use.jinja")).parent.name == "additional_chat_templates"


def test_only_a_damaged_file_is_fetched_again(hub):
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    hub.files = {name: name.encode() for name in [*shards, "model.safetensors.index.json"]}
    hub.run(MODEL_SCRIPT, NAME)
    for name in (shards[1], "model.safetensors.index.json"):
        next(hub.out.rglob(name)).write_text(name.upper())
        hub.requests.clear()
        hub.run(MODEL_SCRIPT, NAME)
        assert hub.requests == [(name, 0)]
    assert hub.found() == hub.files | {"main": COMMIT.encode()}


def test_an_adapter_is_downloaded(hub):
    hub.files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
    hub.run(MODEL_SCRIPT, NAME)
    assert hub.found() == hub.files | {"main": COMMIT.encode()}


def test_models_that_are_refused(hub):
    assert "check the name" in hub.run(MODEL_SCRIPT, "someone/else", status=1)
    assert "usage" in hub.run(MODEL_SCRIPT, "../up", status=2)
    hub.files = {"config.json": b"{}", "pytorch_model.bin": b""}
    assert "no model.safetensors" in hub.run(MODEL_SCRIPT, NAME, status=1)
    assert not list(hub.out.iterdir())


# ---- Data sets


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("fineweb", "fineweb_train_000001 fineweb_train_000002 fineweb_val_000000"),
        ("fineweb-edu", "edu_fineweb_train_000001 edu_fineweb_train_000002 edu_fineweb_val_000000"),
        ("hellaswag", "hellaswag_val"),
    ],
)
def test_each_file_is_fetched_once(hub, name, files):
    for _ in range(2):
        hub.run(DATA_SCRIPT, name, "--shards", "2", "--out", hub.out)
    body = HELLASWAG if name == "hellaswag" else SHARD
    assert hub.found() == {f"{file}.bin": body for file in files.split()}
    assert len(hub.requests) == len(files.split())


def test_a_part_that_is_whole_is_taken(hub):
    hub.out.mkdir()
    (hub.out / ".hellaswag_val.bin.part").write_bytes(HELLASWAG)
    hub.run(DATA_SCRIPT, "hellaswag", "--out", hub.out)
    assert hub.found() == {"hellaswag_val.bin": HELLASWAG}
    assert hub.requests == [("hellaswag_val.bin", len(HELLASWAG))]


@pytest.mark.parametrize("body", [b"<html>", SHARD[:-2]], ids=range(2))
def test_what_is_no_shard_is_not_kept(hub, body):
    hub.shard = body
    said = hub.run(DATA_SCRIPT, "tinyshakespeare", "--out", hub.out, status=1)
    assert "resolve/main/tiny_shakespeare_train.bin" in said
    assert not hub.found()


def test_a_users_file_is_not_replaced(hub):
    hub.out.mkdir()
    (hub.out / "hellaswag_val.bin").write_text("mine")
    assert "remove it" in hub.run(DATA_SCRIPT, "hellaswag", "--out", hub.out, status=1)
    assert hub.found() == {"hellaswag_val.bin": b"mine"}


@pytest.mark.parametrize("call", ["", "wikipedia", "fineweb --shards x", "fineweb --shards 104"])
def test_wrong_calls(hub, call):
    hub.run(DATA_SCRIPT, *call.split(), "--out", hub.out, status=2)
    assert not hub.requests
