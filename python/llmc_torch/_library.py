"""Loads libllmc.so and calls it on PyTorch's devices, streams and memory."""

import ctypes
import functools
import os
import threading
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _abi

# For LLMC_ERROR_ARGUMENT, _DATA, _MEMORY and _UNSUPPORTED. Any other failure is a RuntimeError.
_EXCEPTIONS = {1: ValueError, 3: ValueError, 4: MemoryError, 6: NotImplementedError}


@functools.cache
def _library() -> ctypes.CDLL:
    path = os.environ.get("LLMC_LIBRARY") or str(Path(__file__).with_name("libllmc.so"))
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise RuntimeError(
            f"llmc_torch cannot load its library: {error}. Install the package with pip, "
            "or set LLMC_LIBRARY to the result of `make build/libllmc.so`"
        ) from None


def _invoke(function: str, *arguments: Any) -> None:
    error = _abi.Error()
    status = getattr(_library(), function)(*arguments, byref(error))
    if status:
        raise _EXCEPTIONS.get(status, RuntimeError)(error.message.decode(errors="replace"))


class _Device(NamedTuple):
    handle: c_void_p
    lock: threading.Lock  # a device serves one thread at a time, and ctypes releases the GIL


_devices: dict[tuple[torch.device, bool, bool], _Device] = {}


def _open(device: torch.device, portable: bool, tf32: bool) -> _Device:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"llmc_torch takes CPU and CUDA tensors, not tensors on {device}")
    options = _abi.DeviceOptions(index=device.index or 0, portable=portable, tf32=tf32)
    handle = c_void_p()
    _library()  # outside the try: a missing library is not a missing GPU
    try:
        _invoke(f"llmc_{device.type}_open", byref(options), byref(handle))
    except RuntimeError as error:
        raise RuntimeError(
            f"llmc_torch cannot run on {device}: {error}. CUDA tensors need a package that was "
            "built with the CUDA Toolkit's nvcc on PATH, and a GPU of compute capability 8.0 or up"
        ) from None
    return _Device(handle, threading.Lock())


def raise_label_errors() -> None:
    """Reports a label out of range that a finished GPU kernel met, without waiting."""
    for handle, lock in list(_devices.values()):
        with lock:
            _invoke("llmc_device_check", handle)


def check_labels() -> None:
    """Waits for the GPUs in use, and raises ValueError if a loss met a label out of range."""
    for device, _, _ in list(_devices):
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    raise_label_errors()


class Call:
    """One call into the library. It keeps the tensors whose addresses it hands out alive."""

    def __init__(self, device: torch.device, portable: bool = False, tf32: bool = False) -> None:
        self.device = device
        self.workspace: Tensor | None = None
        self.callback_error: BaseException | None = None
        self._key = (device, portable, tf32)
        self._held: list[Tensor] = []

    def address(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        if tensor.device != self.device:
            raise ValueError(f"tensors must share a device: got {self.device} and {tensor.device}")
        # The library would read a null address as "absent".
        if tensor.numel() and not (tensor.data_ptr() and tensor.untyped_storage().nbytes()):
            raise ValueError(
                f"a {type(tensor).__name__} of shape {list(tensor.shape)} holds no memory: "
                "gather a sharded tensor first, and unwrap a wrapper subclass"
            )
        self._held.append(tensor)
        return tensor.data_ptr()

    def dense(self, tensor: Tensor | None, dtype: torch.dtype) -> int | None:
        """The address of the tensor's values, contiguous and in `dtype`."""
        return None if tensor is None else self.address(tensor.to(dtype).contiguous())

    def run(self, function: str, *structs: ctypes.Structure, sizing: str | None = None) -> None:
        """`sizing` names the function that gives the workspace's size."""
        arguments = [byref(struct) for struct in structs]
        opened = _devices.get(self._key) or _devices.setdefault(self._key, _open(*self._key))
        context = _abi.Context(device=opened.handle)
        if self.device.type == "cuda":  # the library makes the GPU current by itself
            context.stream = torch.cuda.current_stream(self.device).cuda_stream
        with opened.lock:
            if sizing:
                needed = c_size_t()
                _invoke(sizing, opened.handle, *arguments, byref(needed))
                context.workspace = self._allocate_workspace(needed.value)
                context.workspace_bytes = needed.value
            try:
                _invoke(function, byref(context), *arguments)
            finally:
                self.workspace = None
                self._held.clear()
                if self.callback_error:
                    raise self.callback_error

    def _allocate_workspace(self, size: int) -> int:
        slack = 0 if self.device.type == "cuda" else _abi.WORKSPACE_ALIGNMENT
        self.workspace = torch.empty(size + slack, dtype=torch.uint8, device=self.device)
        start = self.workspace.data_ptr()
        return start + (-start % slack if slack else 0)
