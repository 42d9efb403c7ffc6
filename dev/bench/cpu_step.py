"""Time one fp32 GPT-2 training step on the CPU: llmc beside eager PyTorch, on the same threads.

    make NO_CUDA=1 build/libllmc.so && python dev/bench/cpu_step.py

A step is the forward pass, the backward pass, gradient clipping and AdamW. PyTorch runs
transformers' GPT-2 with fused attention, fused AdamW and no dropout. Each side runs in a process
of its own, one after the other. OMP_NUM_THREADS sets the threads of both.
"""

import argparse
import ctypes
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from ctypes import byref, c_float, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from multiprocessing import get_context

Step = Callable[[int], None]
LEARNING_RATE, WEIGHT_DECAY, CLIP, MAX_LENGTH = 1e-4, 0.1, 1.0, 1024


# A struct's `size` lets it stop after the fields that are used.
class Config(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("family", c_int)] + [
        (name, c_int64) for name in ("vocabulary", "max_length", "layers", "width", "heads")
    ]


class Options(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("precision", c_int), ("batch", c_int64), ("length", c_int64))


class Batch(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("sequences", c_int64),
        ("length", c_int64),
        ("tokens", ctypes.POINTER(c_int32)),
        ("targets", ctypes.POINTER(c_int32)),
    )


class Update(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("step", c_int64),
        ("learning_rate", c_float),
        ("weight_decay", c_float),
        ("betas", c_float * 2),
        ("has_betas", ctypes.c_bool),
        ("epsilon", c_float),
        ("gradient_clip", c_float),
    )


def llmc_step(shape: argparse.Namespace, tokens: list[int]) -> Step:
    library = ctypes.CDLL(shape.library)
    error = ctypes.create_string_buffer(1024)

    def call(name: str, *arguments: object) -> None:
        if getattr(library, name)(*arguments, error):
            sys.exit(f"{name}: {error.value.decode()}")

    device, model = c_void_p(), c_void_p()
    sizes = (shape.vocabulary, MAX_LENGTH, shape.layers, shape.width, shape.heads)
    config = Config(ctypes.sizeof(Config), 0, *sizes)
    options = Options(ctypes.sizeof(Options), 0, shape.batch, shape.length)
    call("llmc_cpu_open", None, byref(device))
    call("llmc_model_create", device, byref(config), byref(options), byref(model))
    call("llmc_model_randomize", model, c_uint64(1))
    ids = c_int32 * (len(tokens) - 1)
    batch = Batch(
        ctypes.sizeof(Batch), shape.batch, shape.length, ids(*tokens[:-1]), ids(*tokens[1:])
    )

    def step(number: int) -> None:
        update = Update(
            ctypes.sizeof(Update), number, LEARNING_RATE, WEIGHT_DECAY, gradient_clip=CLIP
        )
        call("llmc_model_accumulate", model, byref(batch), c_int64(0))
        call("llmc_model_update", model, byref(update))

    return step


def pytorch_step(shape: argparse.Namespace, tokens: list[int]) -> Step:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        "gpt2",
        vocab_size=shape.vocabulary,
        n_positions=MAX_LENGTH,
        n_layer=shape.layers,
        n_embd=shape.width,
        n_head=shape.heads,
        activation_function="gelu_pytorch_tanh",
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    build: Callable[..., torch.nn.Module] = transformers.AutoModelForCausalLM.from_config
    model = build(config, attn_implementation="sdpa").train()
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, (0.9, 0.95), weight_decay=WEIGHT_DECAY, fused=True
    )
    inputs = torch.tensor(tokens[:-1]).view(shape.batch, shape.length)
    targets = torch.tensor(tokens[1:])

    def step(_number: int) -> None:
        optimizer.zero_grad()
        logits = model(inputs).logits.flatten(0, 1)
        torch.autograd.backward(torch.nn.functional.cross_entropy(logits, targets))
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()

    return step


SIDES = {"llmc": llmc_step, "pytorch": pytorch_step}


def measure(side: str, shape: argparse.Namespace) -> tuple[float, float]:
    """The median step's elapsed and processor seconds, after two steps of warm-up."""
    tokens = random.Random(1).choices(range(shape.vocabulary), k=shape.batch * shape.length + 1)
    step = SIDES[side](shape, tokens)
    elapsed, processor = [], []
    for number in range(1, shape.steps + 3):
        started, used = time.perf_counter(), time.process_time()
        step(number)
        elapsed.append(time.perf_counter() - started)
        processor.append(time.process_time() - used)
    return statistics.median(elapsed[2:]), statistics.median(processor[2:])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--library", default="build/libllmc.so")
    parser.add_argument("--only", choices=SIDES)
    defaults = {"layers": 12, "width": 768, "heads": 12, "vocabulary": 50257}
    for name, default in (defaults | {"batch": 4, "length": 64, "steps": 5}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    shape = parser.parse_args()

    print(f"{'':8} {'ms a step':>10} {'CPU ms':>10} {'tokens/s':>10}")
    times = {}
    for side in [shape.only] if shape.only else SIDES:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            times[side], used = process.submit(measure, side, shape).result()
        rate = shape.batch * shape.length / times[side]
        print(f"{side:8} {times[side] * 1e3:10.1f} {used * 1e3:10.1f} {rate:10.0f}", flush=True)
    if not shape.only:
        print(f"llmc runs at {times['pytorch'] / times['llmc']:.2f} times PyTorch's speed")


if __name__ == "__main__":
    main()
