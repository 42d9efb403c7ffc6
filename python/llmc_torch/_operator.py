"""Makes a library call into a PyTorch operator, `torch.ops.llmc.NAME`.

An operator is two functions: `allocate(*arguments)` gives its outputs, and is also its fake
implementation, and `compute(outputs, *arguments)` fills them. Every call goes through the
dispatcher, which resolves negative views and lets tensor subclasses unwrap themselves.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

Operator = Callable[..., Sequence[Tensor]]
Gradients = Sequence[Tensor | None]


def operator(name: str, schema: str, allocate: Operator, compute: Callable[..., None]) -> Operator:
    """`schema` lists the arguments, the first of which is a tensor."""

    def kernel(*arguments: Any) -> Sequence[Tensor]:
        outputs = allocate(*arguments)
        compute(outputs, *arguments)
        return outputs

    registered = torch.library.custom_op(
        f"llmc::{name}", kernel, mutates_args=(), schema=f"({schema}) -> Tensor[]"
    )
    registered.register_fake(allocate)
    return getattr(torch.ops.llmc, name).default  # type: ignore[no-any-return]


def _check_tensor(name: str, tensor: Tensor, device: torch.device) -> None:
    """Refuses what the dispatcher would get wrong in silence, or explain badly."""
    if hasattr(tensor, "full_tensor"):
        # Whether its gradient is partial or replicated is something only the caller knows.
        raise TypeError(f"{name} is a DTensor: pass its full_tensor(), or its to_local() shard")
    if tensor.device != device:  # a single meta tensor would select the fake implementation
        raise ValueError(f"tensors must share a device: {name} is on {tensor.device}, not {device}")
    if not torch.compiler.is_compiling() and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{name} has a tangent, but llmc has no forward-mode derivatives")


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
    registered = operator(name, schema, allocate, compute)
    declared = [argument.split() for argument in schema.split(",")]
    tensors = [(at, label) for at, (kind, label) in enumerate(declared) if "Tensor" in kind]

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        keep(ctx, output, *inputs)

    def backward(ctx: Any, upstreams: Gradients) -> Gradients:
        if torch.is_grad_enabled():
            raise RuntimeError(f"llmc::{name} has no second derivative: drop create_graph=True")
        used = any(upstream is not None for upstream in upstreams)
        gradients = differentiate(ctx, upstreams) if used else ()
        return (*gradients, *[None] * (len(declared) - len(gradients)))

    def call(*arguments: Any) -> Sequence[Tensor]:
        for at, label in tensors:
            if arguments[at] is not None:
                _check_tensor(label, arguments[at], arguments[0].device)
        return registered(*arguments)

    torch.library.register_autograd(f"llmc::{name}", backward, setup_context=setup_context)
    return call


class _Witness(torch.autograd.Function):
    """An identity. Autograd frees it just before it runs the operator's backward, unless the
    caller gave retain_graph=True, which is otherwise hidden from an operator."""

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream


def allow_overwrite(output: Tensor) -> Tensor:
    """Lets the operator that made `output` use may_overwrite. Use the result in its place."""
    if torch.compiler.is_compiling() or type(output) is not Tensor or output.grad_fn is None:
        return output
    witnessed: Tensor = _Witness.apply(output)  # type: ignore[no-untyped-call]
    output.grad_fn.metadata["witness"] = weakref.ref(witnessed.grad_fn)  # type: ignore[index]
    return witnessed


def may_overwrite(ctx: Any) -> bool:
    """Whether this backward pass is the last to read the operator's saved tensors."""
    witness = ctx.metadata["witness"]() if "witness" in ctx.metadata else None
    try:
        getattr(witness, "saved_tensors", None)
    except RuntimeError:  # the witness has been freed
        return True
    return False
