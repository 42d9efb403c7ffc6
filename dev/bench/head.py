"""Linear cross-entropy, forward and backward, and gradient filtering on peaked inputs."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import llmc_torch
from head_inputs import Inputs, TokenLosses
from losses import PEERS, LossFunction
from measure import Contender, Row, Settings, interleave, relative_error, with_extra_memory

SHAPES = {  # tokens, vocabulary, width
    "gpt2": (65536, 50304, 768),
    "qwen0.5b": (32768, 151936, 896),
    "llama1b": (16384, 128256, 2048),
    "gemma2b": (8192, 256000, 2304),
    "ragged": (20011, 100277, 1600),
    "tiny": (64, 300, 32),
}
FILTER_EPS = 2**-12  # Cut Cross-Entropy's threshold for bf16
SMOOTHING, SOFTCAP, ENTROPY_BONUS = 0.1, 30.0, 0.1

Method = Callable[[Inputs], Sequence[Tensor]]  # gives dx and dweight, or nothing


def plain_losses(inputs: Inputs, logits: Tensor, rows: slice, smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(logits, inputs.labels[rows], reduction="none", label_smoothing=smoothing)


def capped_losses(inputs: Inputs, logits: Tensor, rows: slice) -> Tensor:
    return plain_losses(inputs, SOFTCAP * torch.tanh(logits / SOFTCAP), rows)


def biased_losses(inputs: Inputs, logits: Tensor, rows: slice) -> Tensor:
    return plain_losses(inputs, logits + inputs.bias.detach(), rows)


def weighted_losses(inputs: Inputs, logits: Tensor, rows: slice) -> Tensor:
    return plain_losses(inputs, logits, rows) * inputs.token_weight[rows]


def policy_losses(inputs: Inputs, logits: Tensor, rows: slice) -> Tensor:
    log_p = logits.log_softmax(-1)
    return weighted_losses(inputs, logits, rows) + ENTROPY_BONUS * (log_p.exp() * log_p).sum(-1)


class Entry(NamedTuple):
    method: Method
    token_losses: TokenLosses = plain_losses  # what the method should be the mean of
    inputs: str = "plain"


def three_matmuls(inputs: Inputs) -> Sequence[Tensor]:
    """Without the last few classes of a ragged vocabulary, which would slow cuBLAS fivefold."""
    x, weight = inputs.x.detach(), inputs.weight.detach()[: len(inputs.weight) // 8 * 8]
    logits = x @ weight.T
    return logits @ weight, logits.T @ x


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


def with_bias(inputs: Inputs) -> Sequence[Tensor]:
    loss = llmc_torch.linear_cross_entropy(inputs.x, inputs.weight, inputs.labels, inputs.bias)
    return torch.autograd.grad(loss, (inputs.x, inputs.weight, inputs.bias))


def with_arg_max(inputs: Inputs) -> Sequence[Tensor]:
    x, weight = inputs.x, inputs.weight
    output = llmc_torch.linear_cross_entropy(x, weight, inputs.labels, return_predicted=True)
    return torch.autograd.grad(output.loss, (x, weight))


def with_token_weight(inputs: Inputs) -> Sequence[Tensor]:
    return ours(token_weight=inputs.token_weight)(inputs)


def policy_gradient(inputs: Inputs) -> Sequence[Tensor]:
    x, weight = inputs.x, inputs.weight
    log_p, entropy = llmc_torch.linear_logprobs_entropy(x, weight, inputs.labels)
    loss = -(inputs.token_weight * log_p + ENTROPY_BONUS * entropy).mean()
    return torch.autograd.grad(loss, (x, weight))


def compare(shape: str, settings: Settings, table: dict[str, Entry]) -> dict[str, Row]:
    inputs_of = functools.cache(lambda kind: Inputs(kind, SHAPES[shape], settings.device))
    exact = functools.cache(lambda kind, losses: inputs_of(kind).exact_gradients(losses))

    def contender(entry: Entry) -> Contender:
        run = partial(entry.method, inputs_of(entry.inputs))

        def facts() -> Row:
            gradients, row = with_extra_memory(run, settings.device)
            if gradients and settings.errors:
                errors = map(relative_error, gradients, exact(entry.inputs, entry.token_losses))
                row.update(zip(("dx_error", "dw_error"), errors, strict=True))
            return row

        return Contender(run) if entry.method is three_matmuls else Contender(run, facts)

    return interleave({name: partial(contender, entry) for name, entry in table.items()}, settings)


def run(shape: str, settings: Settings) -> dict[str, Row]:
    smoothed = partial(plain_losses, smoothing=SMOOTHING)
    table = {
        "floor": Entry(three_matmuls),
        "llmc": Entry(ours()),
        "llmc-1024mib": Entry(ours(workspace_mib=1024)),
        "llmc-128mib": Entry(ours(workspace_mib=128)),
        "llmc-smoothing": Entry(ours(label_smoothing=SMOOTHING), smoothed),
        "llmc-entropy": Entry(policy_gradient, policy_losses),
        "llmc-portable": Entry(ours(portable=True)),
        "llmc-bias": Entry(with_bias, biased_losses),
        "llmc-arg-max": Entry(with_arg_max),
        "llmc-softcap": Entry(ours(softcap=SOFTCAP), capped_losses),
        "llmc-token-weight": Entry(with_token_weight, weighted_losses),
        "llmc-loss-only": Entry(loss_only),
        "llmc-half-ignored": Entry(ours(), inputs="ignored"),
        "llmc-portable-half-ignored": Entry(ours(portable=True), inputs="ignored"),
        **{f"llmc-{kind}": Entry(ours(), inputs=kind) for kind in ("unit", "small", "peaked")},
        **{name: Entry(through_autograd(make)) for name, make in PEERS.items()},
    }
    return compare(shape, settings, table)


def run_filter(shape: str, settings: Settings) -> dict[str, Row]:
    methods: dict[str, Method] = {
        "floor": three_matmuls,
        "llmc": ours(),
        "llmc-lean": ours(mode="lean"),
        "llmc-filtered": ours(mode="lean", filter_eps=FILTER_EPS),
        **{name: through_autograd(PEERS[name]) for name in ("cce", "cce-exact")},
    }
    return compare(shape, settings, {n: Entry(m, inputs="peaked") for n, m in methods.items()})
