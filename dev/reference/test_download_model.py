"""data/download_model.sh against a mock of the hub on the loopback interface."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from programs import run
from samples import random_model, shape

NAME, COMMIT, SCRIPT = "someone/tiny", "0123456789" * 4, "data/download_model.sh"


class Hub(BaseHTTPRequestHandler):
    def answer(self, status, body=b"", headers=(), sent=None):
        self.send_response(status)
        for header in [("Content-Length", len(body)), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body[:sent])

    def do_GET(self):
        hub, name = self.server, self.path.rsplit("/", 1)[1]
        if self.path == f"/api/models/{NAME}/revision/main":
            siblings = [{"rfilename": file} for file in hub.files]
            self.answer(200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.answer(401)
        elif self.path == f"/{NAME}/resolve/{COMMIT}/{name}":
            self.answer(302, headers=[("Location", f"/storage/{name}")])
        elif self.path == f"/storage/{name}":
            self.send_file(name, hub.files[name])
        else:
            self.answer(404)

    def send_file(self, name, body):
        hub, span = self.server, self.headers["Range"]
        start = int(span.removeprefix("bytes=").rstrip("-")) if span and hub.has_ranges else 0
        hub.sent.append((name, start))
        if start:
            span = f"bytes {start}-{len(body) - 1}/{len(body)}"
            self.answer(206, body[start:], [("Content-Range", span)])
        else:
            self.answer(200, body, sent=100 if name == hub.cut else None)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    model = random_model("llama", shape(99, 2, 32, (2, 1), 40))
    model.save_pretrained(tmp_path / "model", max_shard_size="40KB")
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
        server.token, server.cut, server.has_ranges, server.sent = None, None, True, []
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "the cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def download():
    return {file.name: file.read_bytes() for file in Path(run(SCRIPT, NAME).strip()).iterdir()}


def test_the_command_in_the_message_makes_the_name_work(hub, tmp_path):
    assert f"{SCRIPT} {NAME}" in run("bin/llmc", "convert", NAME, tmp_path / "out", status=1)
    wanted = dict(hub.files)
    hub.files |= dict.fromkeys(["pytorch_model.bin", "onnx/config.json", "../config.json"], b"no")
    assert download() == wanted
    run("bin/llmc", "convert", NAME, tmp_path / "out")
    assert snapshot_download(NAME, cache_dir=tmp_path / "the cache", local_files_only=True)
    hub.sent.clear()
    assert download() == wanted
    assert not hub.sent


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_cut_download_continues(hub, has_ranges, tmp_path):
    cut = hub.cut = min(name for name in hub.files if name.endswith(".safetensors"))
    assert "run this again" in run(SCRIPT, NAME, status=1)
    assert SCRIPT in run("bin/llmc", "convert", NAME, tmp_path / "out", status=1)
    hub.cut, hub.has_ranges = None, has_ranges
    assert download() == hub.files
    assert ((cut, 100) in hub.sent) == has_ranges


def test_a_gated_model_needs_a_token(hub, monkeypatch):
    hub.token = "made-up"
    assert "HF_TOKEN" in run(SCRIPT, NAME, status=1)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert download() == hub.files


def test_refusals(hub):
    assert "check the name" in run(SCRIPT, "someone/else", status=1)
    assert "usage" in run(SCRIPT, "../up", status=2)
    hub.files = {"config.json": b"{}", "pytorch_model.bin": b""}
    assert "no model.safetensors" in run(SCRIPT, NAME, status=1)
