"""Times bin/llmc tokenize against the tokenizers library, on the same rows and threads.

llmc's time is the whole command's: it loads the tokenizer, parses the JSONL and writes shards.
The library's is that of encode_batch_fast alone, on text already in memory.
"""

import argparse
import json
import os
import random
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

ROOT = Path(__file__).resolve().parents[2]
ROW_CHARACTERS = 4000
ROWS_IN_A_BATCH = 1000


def read_text(files: list[Path], megabytes: int) -> str:
    """By default Python's standard library, which is everywhere and mixes code with prose."""
    parts, size = [], 0
    for path in files or sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        parts.append(path.read_text(encoding="utf-8", errors="replace"))
        size += len(parts[-1])
        if size >= megabytes * 10**6:
            break
    return "".join(parts)[: megabytes * 10**6]


def best_time(work: Callable[[], int], rounds: int) -> tuple[float, int]:
    best, tokens = float("inf"), 0
    for _ in range(rounds):
        start = time.perf_counter()
        tokens = work()
        best = min(best, time.perf_counter() - start)
    return best, tokens


def run_llmc(tokenizer: str, path: Path) -> int:
    command = [ROOT / "bin/llmc", "tokenize", "--tokenizer", tokenizer, "--out", path, path]
    result = subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return int(result.stdout.split()[0])


def run_library(library: Tokenizer, texts: list[str]) -> int:
    tokens = len(texts)  # llmc puts a delimiter before each
    for at in range(0, len(texts), ROWS_IN_A_BATCH):
        batch = texts[at : at + ROWS_IN_A_BATCH]
        tokens += sum(map(len, library.encode_batch_fast(batch, add_special_tokens=False)))
    return tokens


def compare(tokenizer: str, name: str, texts: list[str], rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        ours, our_tokens = best_time(partial(run_llmc, tokenizer, path), rounds)
    library = Tokenizer.from_file(tokenizer)
    theirs, their_tokens = best_time(partial(run_library, library, texts), rounds)
    if our_tokens != their_tokens:
        raise SystemExit(f"{name}: llmc gave {our_tokens} tokens and the library {their_tokens}")
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    print(
        f"| {name} | {megabytes:.0f} | {megabytes / ours:.1f} | {megabytes / theirs:.1f} "
        f"| {theirs / ours:.1f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="text to use")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="file or hub name")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--megabytes", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)
    tokenizer = arguments.tokenizer
    if not Path(tokenizer).is_file():
        tokenizer = hf_hub_download(tokenizer, "tokenizer.json")

    text = read_text(arguments.files, arguments.megabytes)
    word = "".join(random.Random(0).choices("etaoinshrdlu", k=4 * 10**6))
    inputs = {
        "Rows": [text[at : at + ROW_CHARACTERS] for at in range(0, len(text), ROW_CHARACTERS)],
        "One document": [text[: 8 * 10**6]],
        "One word": [word[: 10**6]],
        "One longer word": [word],
    }
    print(f"{arguments.tokenizer}, {arguments.threads} threads\n")
    print("| Input | MB | llmc, MB/s | tokenizers, MB/s | Ratio |\n|---|--:|--:|--:|--:|")
    for name, texts in inputs.items():
        compare(tokenizer, name, texts, arguments.rounds)


if __name__ == "__main__":
    main()
