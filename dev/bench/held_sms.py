"""The LM head's matmuls beside a kernel that holds 16 SMs, as NCCL's does during a reduction."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import head
from head_inputs import Inputs
from measure import Contender, Row, Settings, interleave

SHAPES = {name: head.SHAPES[name] for name in ("gpt2", "llama1b")}
HELD_SMS, THREADS = 16, 1024  # beside so many threads, no matmul's block has room for its registers
HOLDER = """
extern "C" __global__ void hold(volatile int *released) {
    long long start = clock64();
    while (threadIdx.x == 0 && !*released && clock64() - start < 2000000000LL) __nanosleep(10000);
    __syncthreads();
}
"""


@functools.cache
def holder() -> tuple[Any, torch.cuda.Stream]:
    return torch.cuda._compile_kernel(HOLDER, "hold"), torch.cuda.Stream(priority=-1)


def beside_holder(run: Callable[[], Any]) -> Contender:
    kernel, side = holder()
    released = torch.ones(1, dtype=torch.int32, device="cuda")
    run()  # loading a kernel would wait for the holder

    def held() -> None:
        released.fill_(0)
        side.wait_stream(torch.cuda.current_stream())
        kernel(grid=(HELD_SMS, 1, 1), block=(THREADS, 1, 1), args=[released], stream=side)
        run()
        released.fill_(1)
        torch.cuda.current_stream().wait_stream(side)

    return Contender(held)


def run(shape: str, settings: Settings) -> dict[str, Row]:
    inputs = Inputs("plain", SHAPES[shape], settings.device)
    makers: dict[str, Callable[[], Contender]] = {}
    for name, method in {"floor": head.three_matmuls, "llmc": head.ours()}.items():
        makers[name] = partial(Contender, partial(method, inputs))
        makers[f"{name}-held"] = partial(beside_holder, partial(method, inputs))
    return interleave(makers, settings)
