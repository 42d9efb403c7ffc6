import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def llmc(tmp_path):
    def run(*arguments):
        subprocess.run([ROOT / "bin/llmc", *map(str, arguments)], cwd=tmp_path, check=True)

    return run


@pytest.fixture
def train(llmc):
    def run(folder, *flags, data=ROOT / "docs/training.md"):
        llmc("train", "-e", "demo", "-i", data, "-b", 1, "-t", 32, "-m", 2, "-o", folder, *flags)

    return run
