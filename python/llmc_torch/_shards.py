"""A vocabulary split over the ranks of a torch.distributed process group."""

import ctypes
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _abi
from ._library import Call

# An operator cannot take a group, so it takes the group's name.
_groups: "weakref.WeakValueDictionary[str, dist.ProcessGroup]" = weakref.WeakValueDictionary()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name(group: "dist.ProcessGroup") -> str:
    _groups[group.group_name] = getattr(group, "real_obj", group)  # the compiler passes a proxy
    return group.group_name


def _group(name: str) -> "dist.ProcessGroup":
    if name not in _groups:
        raise ValueError(f"process group {name!r} is gone, or this graph is from another process")
    return _groups[name]


def identify(
    group: "dist.ProcessGroup | None", sizes: Sequence[int] | None, columns: int, like: Tensor
) -> tuple[str | None, list[int] | None]:
    """The group's name and every rank's number of classes, as the operators take them."""
    if group is None:
        if sizes is not None:
            raise ValueError("shard_sizes needs a process_group")
        return None, None
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    if sizes is None:
        # Asked on every call: no rank can tell from its own shard that another's has changed.
        gathered = like.new_zeros(ranks, dtype=torch.int64)
        gathered[rank] = columns
        dist.all_reduce(gathered, group=group)
        sizes = gathered.tolist()
    if len(sizes) != ranks or sizes[rank] != columns:
        raise ValueError(
            f"shard_sizes is {list(sizes)}, but rank {rank} of {ranks} holds {columns} classes"
        )
    return _name(group), list(sizes)


def describe(call: Call, group_name: str, sizes: Sequence[int]) -> Any:
    """A pointer to an llmc_vocabulary_shards whose collective runs on the call's workspace."""
    group = _group(group_name)

    def view(address: int, size: int) -> Tensor:
        assert call.workspace is not None
        return call.workspace.narrow(0, address - call.workspace.data_ptr(), size)

    # The library's stream is torch's current one, which the collective is ordered with.
    def all_gather(_user: int, send: int, receive: int, size: int, _stream: int) -> int:
        try:
            parts = [view(receive + rank * size, size) for rank in range(len(sizes))]
            dist.all_gather(parts, view(send, size), group=group)
        except BaseException as error:  # it cannot cross the C frames
            call.callback_error = error
            return 1
        return 0

    bounds = (ctypes.c_int64 * (len(sizes) + 1))(0, *itertools.accumulate(sizes))
    return ctypes.pointer(
        _abi.VocabularyShards(
            rank=dist.get_rank(group),
            ranks=len(sizes),
            bounds=bounds,
            all_gather=_abi.AllGather(all_gather),
        )
    )


def sum_over_ranks(tensor: Tensor, group_name: str) -> None:
    dist.all_reduce(tensor, group=_group(group_name))
