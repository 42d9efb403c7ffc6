"""Checks of the arguments that several functions share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _abi

# Anything smaller would reach the library as a float32 0, which selects an option's default.
SMALLEST_FLOAT = 2.0**-149


def require_float(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _abi.DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}")


def require_shape(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is not None and tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def require_mask(name: str, mask: Tensor | None) -> None:
    if mask is not None and mask.dtype not in (torch.bool, torch.uint8):
        raise TypeError(f"{name} must be a bool tensor in which True hides, not {mask.dtype}")


def require_labels(target: Tensor) -> None:
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(f"target must hold class indices, not {target.dtype}")


def require_positive(name: str, value: float | None) -> None:
    if value is not None and not value >= SMALLEST_FLOAT:
        raise ValueError(f"{name} must be above 0 in float32, not {value}")


def matmul_dtype(**tensors: Tensor | None) -> torch.dtype:
    """The type that these tensors are multiplied in: autocast's, or else the one they share."""
    given = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    for name, tensor in given:
        require_float(name, tensor)
    first_name, first = given[0]
    kind = "cuda" if first.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    for name, tensor in given:
        if tensor.dtype != first.dtype:
            raise TypeError(
                f"{first_name} is {first.dtype} and {name} is {tensor.dtype}: "
                "outside autocast they must have one type"
            )
    return first.dtype
