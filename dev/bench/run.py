#!/usr/bin/env python3
"""Times llmc beside its peers: one JSON line a result, then a table and the targets' verdicts.

Times are medians over rounds, in bf16 on random data. A peer that is not installed is reported
and passed over: liger-kernel, cut-cross-entropy, quack-kernels, transformers and peft.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple, TextIO

import torch

import attention
import finetune
import head
import held_sms
import patched_model
import report
import softmax
import step
import time_to_loss
from measure import Row, Settings, failure


class Bench(NamedTuple):
    shapes: Collection[str]
    run: Callable[[str, Settings], dict[str, Row]]
    compiled: tuple[tuple[str, ...], ...] = ()  # peers with a compile cache; a process a group


BENCHES = {
    "head": Bench(
        head.SHAPES, head.run, (("compile",), ("liger", "cce"), ("cce-exact",), ("quack",))
    ),
    "filter": Bench(head.SHAPES, head.run_filter),
    "held": Bench(held_sms.SHAPES, held_sms.run),
    "attention": Bench(attention.SHAPES, attention.run),
    "softmax": Bench(softmax.SHAPES, softmax.run, (("compile",),)),
    "step": Bench(step.SHAPES, step.run, (("compile",),)),
    "loss": Bench(time_to_loss.SHAPES, time_to_loss.run, (("compile",),)),
    "transfer": Bench(time_to_loss.TRANSFER_SHAPES, time_to_loss.run_transfer),
    "lora": Bench(finetune.SHAPES, finetune.run_lora, (("peft-compile",),)),
    "offload": Bench(finetune.SHAPES, finetune.run_offload),
    "patch": Bench(patched_model.SHAPES, patched_model.run),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("benches", nargs="*", metavar="BENCH", help=f"any of {', '.join(BENCHES)}; default: all")
    add("--shapes", help="names between commas; default: all on a GPU, and tiny on a CPU")
    add("--only", default="*", help="contenders between commas, with wildcards: 'floor,llmc*'")
    add("--rounds", type=int, default=5, help="default: 5; 0 only fills compile caches")
    add("--no-errors", action="store_true", help="skip the reference gradients")
    add("--warm", action="store_true", help="first compile the peers in parallel processes")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, default=Path("bench.jsonl"), help="default: bench.jsonl")
    add("--append", action="store_true", help="keep the results that --out already holds")
    arguments = parser.parse_args()
    for name in set(arguments.benches) - set(BENCHES):
        parser.error(f"no benchmark is named {name}")
    known = sorted({shape for bench in BENCHES.values() for shape in bench.shapes})
    if arguments.shapes:
        arguments.shapes = arguments.shapes.split(",")
    else:
        arguments.shapes = [s for s in known if (s == "tiny") == (arguments.device == "cpu")]
    for name in set(arguments.shapes) - set(known):
        parser.error(f"no shape is named {name}: choose from {', '.join(known)}")
    if arguments.rounds < 0:
        parser.error("--rounds must not be negative")
    return arguments


def warm(cases: list[tuple[str, str]], settings: Settings) -> None:
    """Runs every compiled peer of these cases once, all at the same time."""
    processes = []
    environment = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    for bench, shape in cases:
        for group in BENCHES[bench].compiled:
            if only := ",".join(filter(settings.wants, group)):
                flags = f"{bench} --shapes {shape} --only {only} --device {settings.device}"
                command = [sys.executable, __file__, *flags.split(), "--rounds", "0"]
                processes.append(subprocess.Popen(command, env=environment))
    for process in processes:
        process.wait()


def measure_case(bench: str, shape: str, settings: Settings) -> dict[str, Row]:
    print(f"{bench} {shape}", file=sys.stderr, flush=True)
    torch.manual_seed(0)
    try:
        return BENCHES[bench].run(shape, settings)
    except Exception as error:
        return {"llmc": failure(error)}
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def fill_caches(cases: list[tuple[str, str]], settings: Settings) -> None:
    for case in cases:
        for name, row in measure_case(*case, settings).items():
            if "error" in row:
                print(*case, name, row["error"], file=sys.stderr)


def write(out: TextIO, row: Row) -> None:
    rounded = {key: float(f"{v:.5g}") if isinstance(v, float) else v for key, v in row.items()}
    print(json.dumps(rounded), file=out, flush=True)


def main() -> int:
    arguments = parse_arguments()
    # Handing each backward pass to autograd's thread can take longer than a short kernel runs.
    torch.autograd.set_multithreading_enabled(False)
    only = arguments.only.split(",")
    settings = Settings(arguments.device, only, arguments.rounds, not arguments.no_errors)
    cases = [
        (bench, shape)
        for bench in arguments.benches or BENCHES
        for shape in BENCHES[bench].shapes
        if shape in arguments.shapes
    ]
    if arguments.warm:  # in two waves, each of which fits in 80 GB
        warm([case for case in cases if case[0] == "head"], settings)
        warm([case for case in cases if case[0] != "head"], settings)
    if not settings.rounds:
        if not arguments.warm:
            fill_caches(cases, settings)
        return 0
    failed = False
    with arguments.out.open("a" if arguments.append else "w") as out:
        card = torch.cuda.get_device_name() if settings.device == "cuda" else "cpu"
        write(out, {"device": card, "torch": torch.__version__, "rounds": settings.rounds})
        for bench, shape in cases:
            for name, row in measure_case(bench, shape, settings).items():
                write(out, {"bench": bench, "shape": shape, "contender": name, **row})
                failed |= name.startswith("llmc") and "error" in row
    report.show(report.read(arguments.out))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
