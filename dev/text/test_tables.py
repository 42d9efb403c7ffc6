"""The conversions that llmc gives for CSV, TSV and Parquet files, run as it prints them."""

import csv
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

LLMC = Path(__file__).resolve().parents[2] / "bin" / "llmc"
ROWS = [
    {"prompt": 'Say "Schön", twice:\r\n', "completion": " Schön,\tSchön"},
    {"prompt": "007", "completion": " long" * 30000},
]


def write_table(path):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
        return
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "wt", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(
            file, list(ROWS[0]), delimiter="\t" if path.suffix == ".tsv" else ","
        )
        writer.writeheader()
        writer.writerows(ROWS)


def tokenize(folder, name):
    return subprocess.run(
        [LLMC, "tokenize", "--ids", name], cwd=folder, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    "name", ["rows.csv", "rows.csv.gz", "rows.tsv", "rows.parquet", "it's $(mine).CSV"]
)
def test_the_conversion_gives_the_same_tokens(tmp_path, name):
    write_table(tmp_path / name)
    refused = tokenize(tmp_path, name)
    assert refused.returncode == 1
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = refused.stderr.splitlines()[-1]
    subprocess.run(command, shell=True, cwd=tmp_path, env={**os.environ, "PATH": path}, check=True)

    (tmp_path / "clean.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    converted = tokenize(tmp_path, f"{name}.jsonl")
    assert converted.returncode == 0
    assert converted.stdout == tokenize(tmp_path, "clean.jsonl").stdout
