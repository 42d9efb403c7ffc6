"""Makes a library call into a PyTorch operator.

An operator is two functions: `allocate(*arguments)` gives its outputs, and is also its fake
implementation, and `compute(outputs, *arguments)` fills them. Eager calls skip the dispatcher.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Operator = Callable[..., Sequence[Tensor]]
Gradients = Sequence[Tensor | None]

_operators = torch.library.Library("llmc", "DEF")


def is_traced(tensor: Tensor) -> bool:
    """Whether a compiler, a dispatch mode or a tensor subclass needs to see the operator."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or torch._C._len_torch_dispatch_stack() > 0
    )


def may_overwrite(saved: Tensor) -> bool:
    """Whether this backward pass is the last to read a saved tensor."""
    return not is_traced(saved) and not torch._C._autograd._get_current_graph_task_keep_graph()


def _register(
    name: str, schema: str, allocate: Operator, compute: Callable[..., None]
) -> tuple[Operator, Operator]:
    def kernel(*arguments: Any) -> Sequence[Tensor]:
        outputs = allocate(*arguments)
        compute(outputs, *arguments)
        return outputs

    _operators.define(f"{name}({schema}) -> Tensor[]")
    _operators.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"llmc::{name}", allocate, lib=_operators)
    return kernel, getattr(torch.ops.llmc, name).default


def _choose(eager: Operator, registered: Operator) -> Operator:
    def call(*arguments: Any) -> Sequence[Tensor]:
        return registered(*arguments) if is_traced(arguments[0]) else eager(*arguments)

    return call


def operator(name: str, schema: str, allocate: Operator, compute: Callable[..., None]) -> Operator:
    return _choose(*_register(name, schema, allocate, compute))


def differentiable_operator(
    name: str,
    schema: str,
    allocate: Operator,
    compute: Callable[..., None],
    keep: Callable[..., None],
    differentiate: Callable[[Any, Gradients], Gradients],
) -> Operator:
    """`keep(ctx, outputs, *arguments)` saves what `differentiate(ctx, upstreams)` needs to give
    the gradients of the leading arguments. The upstream of an unused output is None."""
    kernel, registered = _register(name, schema, allocate, compute)
    count = schema.count(",") + 1

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        keep(ctx, output, *inputs)

    def backward(ctx: Any, upstreams: Gradients) -> Gradients:
        if torch.is_grad_enabled():
            raise RuntimeError(f"llmc::{name} has no second derivative: drop create_graph=True")
        used = any(upstream is not None for upstream in upstreams)
        gradients = differentiate(ctx, upstreams) if used else ()
        return (*gradients, *[None] * (count - len(gradients)))

    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        outputs = kernel(*arguments)
        setup_context(ctx, arguments, outputs)
        return tuple(outputs)

    torch.library.register_autograd(
        f"llmc::{name}", backward, setup_context=setup_context, lib=_operators
    )
    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(lambda ctx, *upstreams: backward(ctx, upstreams)),
    }
    function: Any = type(f"llmc_{name}", (torch.autograd.Function,), methods)
    return _choose(function.apply, registered)
