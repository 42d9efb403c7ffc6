"""Times bin/llmc tokenize on chats against transformers' apply_chat_template with tokenizing.

Both run on one thread, and the times are CPU seconds. llmc's is the whole command's: it loads the
tokenizer, parses the JSONL, finds the replies and writes shards. transformers' is that of
apply_chat_template alone, on batches of chats already in memory.
"""

import argparse
import importlib.util
import json
import os
import random
import resource
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from transformers import PreTrainedTokenizerFast

ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = ["smollm2", "llama3_2", "qwen3", "gemma3"]
MARKERS = [
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<start_of_turn>",
    "<end_of_turn>",
]
SHAPES = [(1, 20), (4, 80)]  # exchanges in a chat, and the mean words in a message
CHATS_IN_A_BATCH = 1000

Chat = list[dict[str, str]]


def make_chats(words_in_all: int, exchanges: int, mean_words: int) -> list[Chat]:
    """Each message is a stretch of the manual."""
    words = " ".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md"))).split()
    words = [word for word in words if "<" not in word]
    rng = random.Random(0)

    def message(role: str) -> dict[str, str]:
        length = rng.randrange(1, 2 * mean_words)
        first = rng.randrange(len(words) - length)
        return {"role": role, "content": " ".join(words[first : first + length])}

    count = words_in_all // (2 * exchanges * mean_words)
    return [[message(role) for role in ["user", "assistant"] * exchanges] for _ in range(count)]


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_llmc(folder: Path) -> tuple[float, int]:
    command = [
        str(ROOT / "bin/llmc"),
        *["tokenize", "--tokenizer", ".", "--out", "out/s", "chats.jsonl"],
    ]
    start = children_seconds()
    result = subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return children_seconds() - start, int(result.stdout.split()[0])


def run_transformers(tokenizer: Any, chats: list[Chat]) -> tuple[float, int]:
    start, tokens = time.process_time(), 0
    for at in range(0, len(chats), CHATS_IN_A_BATCH):
        batch = tokenizer.apply_chat_template(chats[at : at + CHATS_IN_A_BATCH], return_dict=False)
        tokens += sum(map(len, batch))
    return time.process_time() - start, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="*", default=TEMPLATES, help="names in trl's package")
    parser.add_argument("--words", type=int, default=1_000_000, help="in each set of chats")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = "1"
    trl = importlib.util.find_spec("trl")
    if not trl or not trl.origin:
        raise SystemExit("the templates come from the trl package, which is not installed")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=hf_hub_download(MODEL, "tokenizer.json"),
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
    )
    tokenizer.add_tokens(MARKERS, special_tokens=True)

    print("| Template | Exchanges | llmc, chats/s | transformers, chats/s | Ratio |")
    print("|---|--:|--:|--:|--:|")
    for name in arguments.templates:
        path = Path(trl.origin).parent / f"chat_templates/{name}.jinja"
        tokenizer.chat_template = path.read_text(encoding="utf-8")
        for exchanges, mean_words in SHAPES:
            chats = make_chats(arguments.words, exchanges, mean_words)
            with tempfile.TemporaryDirectory() as folder:
                tokenizer.save_pretrained(folder)
                rows = "".join(json.dumps({"messages": chat}) + "\n" for chat in chats)
                (Path(folder) / "chats.jsonl").write_text(rows)
                ours, our_tokens = min(run_llmc(Path(folder)) for _ in range(arguments.rounds))
            theirs, tokens = min(
                run_transformers(tokenizer, chats) for _ in range(arguments.rounds)
            )
            # A reply is encoded apart from its prompt, which can change the count by one.
            if abs(our_tokens - tokens) > exchanges * len(chats):
                raise SystemExit(f"{name}: llmc gave {our_tokens} tokens, transformers {tokens}")
            print(
                f"| {name} | {exchanges} | {len(chats) / ours:,.0f} | {len(chats) / theirs:,.0f} "
                f"| {theirs / ours:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
