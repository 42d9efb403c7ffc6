"""Runs llmc's programs for the tests."""

from __future__ import annotations

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(program: str, *arguments: object, status: int = 0, cwd: Path | None = None) -> str:
    """Gives standard output, or standard error when a failure is expected."""
    command = [str(ROOT / program), *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    print(result.stdout, result.stderr)
    assert result.returncode == status, f"{program} exited with {result.returncode}"
    return result.stderr if status else result.stdout
