"""The peers' linear cross-entropy. Each is imported or compiled when it is first asked for."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, weight and labels


def plain_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy((x @ weight.T).float(), labels)


def compiled() -> LossFunction:
    return torch.compile(plain_loss, dynamic=False, fullgraph=True)


def liger(sums: torch.dtype | None = None) -> LossFunction:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return partial(liger_fused_linear_cross_entropy, accum_dtype=sums)


def cce(implementation: str = "cce") -> LossFunction:
    from cut_cross_entropy import linear_cross_entropy

    return partial(linear_cross_entropy, impl=implementation)


def quack() -> LossFunction:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    loss: LossFunction = chunked_linear_cross_entropy
    return loss


PEERS: dict[str, Callable[[], LossFunction]] = {
    "compile": compiled,
    "liger": liger,
    "liger-fp32": partial(liger, torch.float32),
    "cce": cce,
    "cce-exact": partial(cce, "cce_exact"),
    "quack": quack,
}
