# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs
"""data/download_dataset.sh against a mock of the hub on loopback: make test-downloads."""

import os
import struct
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "data/download_dataset.sh"
SHARD = struct.pack("<3i1012x", 20240520, 1, 3000) + struct.pack("<3000H", *range(3000))
HELLASWAG = struct.pack("<4i1008x", 20240522, 1, 0, 0)


class Hub(BaseHTTPRequestHandler):
    """Redirects to its storage, as the hub does, and honours ranges."""

    def do_GET(self):
        if self.path.startswith("/datasets/"):
            self.send_response(302)
            self.send_header("Location", "/storage/" + self.path.split("/resolve/main/")[1])
            self.end_headers()
            return
        name, server = self.path.removeprefix("/storage/"), self.server
        first = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((name, first))
        body = HELLASWAG if name.startswith("hellaswag") else server.shard
        self.send_response(server.status or (206 if first else 200))
        self.send_header("Content-Length", str(len(body) - first))
        self.send_header("Content-Range", f"bytes {first}-{len(body) - 1}/{len(body)}")
        self.end_headers()
        self.wfile.write(body[first : server.breaks_at])


@pytest.fixture
def hub():
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.shard, server.status, server.breaks_at = [], SHARD, None, None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def download(hub, folder, *arguments):
    settings = {"PATH": os.environ["PATH"], "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
    command = [SCRIPT, *arguments, "--out", folder]
    return subprocess.run(command, env=settings, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("tinyshakespeare", "tiny_shakespeare_train tiny_shakespeare_val"),
        ("fineweb", "fineweb_train_000001 fineweb_train_000002 fineweb_val_000000"),
        ("fineweb-edu", "edu_fineweb_train_000001 edu_fineweb_train_000002 edu_fineweb_val_000000"),
        ("hellaswag", "hellaswag_val"),
    ],
)
def test_each_file_is_fetched_once(hub, tmp_path, name, files):
    folder = tmp_path / "my data"
    for _ in range(2):
        assert download(hub, folder, name, "--shards", "2").returncode == 0
    assert sorted(path.stem for path in folder.iterdir()) == files.split()
    assert {path.read_bytes() for path in folder.iterdir()} <= {SHARD, HELLASWAG}
    assert len(hub.requests) == len(files.split())


def test_a_broken_download_goes_on(hub, tmp_path):
    hub.breaks_at = 2000
    assert download(hub, tmp_path, "tinyshakespeare").returncode == 1
    assert not list(tmp_path.glob("*.bin"))
    hub.breaks_at = None
    assert download(hub, tmp_path, "tinyshakespeare").returncode == 0
    assert ("tiny_shakespeare_train.bin", 2000) in hub.requests
    assert (tmp_path / "tiny_shakespeare_train.bin").read_bytes() == SHARD


@pytest.mark.parametrize(
    ("status", "body"), [(404, b"No"), (200, b"<html>"), (200, SHARD[:-2])], ids=range(3)
)
def test_a_wrong_answer_leaves_no_file(hub, tmp_path, status, body):
    hub.status, hub.shard = status, body
    result = download(hub, tmp_path, "tinyshakespeare")
    assert result.returncode == 1
    assert "resolve/main/tiny_shakespeare_train.bin" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("call", ["", "wikipedia", "fineweb --shards x", "fineweb --shards 104"])
def test_wrong_calls(hub, tmp_path, call):
    assert download(hub, tmp_path, *call.split()).returncode == 2
    assert not hub.requests
