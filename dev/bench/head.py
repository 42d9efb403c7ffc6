"""Linear cross-entropy, forward and backward, and gradient filtering on peaked inputs."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import llmc_torch
from head_inputs import Inputs
from llmc_torch._head import Head, compute
from llmc_torch._loss import Loss
from losses import PEERS, LossFunction
from measure import Contender, Row, Settings, interleave, relative_error, with_extra_memory

SHAPES = {  # tokens, vocabulary, width
    "gpt2": (65536, 50304, 768),
    "qwen0.5b": (32768, 151936, 896),
    "llama1b": (16384, 128256, 2048),
    "gemma2b": (8192, 256000, 2304),
    "tiny": (64, 300, 32),
}
FILTER_EPS = 2**-12  # Cut Cross-Entropy's threshold for bf16

Method = Callable[[Inputs], Sequence[Tensor]]  # gives dx and dweight, or nothing


def three_matmuls(inputs: Inputs) -> Sequence[Tensor]:
    x, weight = inputs.x.detach(), inputs.weight.detach()
    logits = x @ weight.T
    return logits @ weight, logits.T @ x


def library_call(
    inputs: Inputs, mode: str = "fused", filter_eps: float = 0.0, portable: bool = False
) -> Sequence[Tensor]:
    """What the trainer runs: one call gives the loss, dx and an fp32 dweight."""
    x, weight = inputs.x.detach(), inputs.weight.detach()
    head = Head(x, weight, None, x.dtype, mode, filter_eps, 0, 0, portable)
    loss = Loss(inputs.labels, outputs="loss dx dweight")
    gradients = [torch.empty_like(x), torch.empty_like(weight, dtype=torch.float32)]
    compute([x.new_empty((), dtype=torch.float32), *gradients], *head, *loss)
    return gradients


def loss_only(inputs: Inputs) -> Sequence[Tensor]:
    llmc_torch.linear_cross_entropy(inputs.x.detach(), inputs.weight.detach(), inputs.labels)
    return ()


def through_autograd(make_loss: Callable[[], LossFunction]) -> Method:
    loss = functools.cache(make_loss)

    def method(inputs: Inputs) -> Sequence[Tensor]:
        x, weight = inputs.x, inputs.weight
        return torch.autograd.grad(loss()(x, weight, inputs.labels), (x, weight))

    return method


def ours(**options: Any) -> Method:
    return through_autograd(lambda: partial(llmc_torch.linear_cross_entropy, **options))


def compare(shape: str, settings: Settings, table: dict[str, tuple[Method, str]]) -> dict[str, Row]:
    """`table` gives each contender's method and kind of inputs."""
    inputs_of = functools.cache(lambda kind: Inputs(kind, SHAPES[shape], settings.device))

    def contender(method: Method, kind: str) -> Contender:
        inputs = inputs_of(kind)
        run = partial(method, inputs)

        def facts() -> Row:
            gradients, row = with_extra_memory(run, settings.device)
            if gradients and settings.errors:
                errors = map(relative_error, gradients, inputs.exact_gradients)
                row.update(zip(("dx_error", "dw_error"), errors, strict=True))
            return row

        return Contender(run) if method is three_matmuls else Contender(run, facts)

    return interleave({name: partial(contender, *entry) for name, entry in table.items()}, settings)


def run(shape: str, settings: Settings) -> dict[str, Row]:
    table: dict[str, tuple[Method, str]] = {
        "floor": (three_matmuls, "plain"),
        "llmc": (library_call, "plain"),
        "llmc-autograd": (ours(), "plain"),
        "llmc-lean": (partial(library_call, mode="lean"), "plain"),
        "llmc-lean-autograd": (ours(mode="lean"), "plain"),
        "llmc-loss-only": (loss_only, "plain"),
        "llmc-half-ignored": (library_call, "ignored"),
        "llmc-portable": (partial(library_call, portable=True), "plain"),
        **{f"llmc-{kind}": (library_call, kind) for kind in ("unit", "small", "peaked")},
        **{name: (through_autograd(make), "plain") for name, make in PEERS.items()},
    }
    return compare(shape, settings, table)


def run_filter(shape: str, settings: Settings) -> dict[str, Row]:
    methods: dict[str, Method] = {
        "floor": three_matmuls,
        "llmc": library_call,
        "llmc-lean": partial(library_call, mode="lean"),
        "llmc-filtered": partial(library_call, mode="lean", filter_eps=FILTER_EPS),
        "llmc-filtered-autograd": ours(mode="lean", filter_eps=FILTER_EPS),
        **{name: through_autograd(PEERS[name]) for name in ("cce", "cce-exact")},
    }
    return compare(shape, settings, {name: (method, "peaked") for name, method in methods.items()})
