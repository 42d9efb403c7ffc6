"""Two processes with uneven shards of the vocabulary, against the whole one in float64."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import llmc_torch
import oracle

SIZES = [130, 387]


def compare(ours, reference, inputs, own, class_axes):
    """`class_axes` gives the axis on which each input is sharded, or None."""

    def shard(tensors):
        pairs = zip(tensors, class_axes, strict=True)
        return [t if axis is None else t.narrow(axis, *own) for t, axis in pairs]

    got = oracle.evaluate(ours, shard(inputs))
    want = oracle.evaluate(reference, oracle.in_float64(inputs))
    want[-len(inputs) :] = shard(want[-len(inputs) :])
    errors = [oracle.error(a, b) for a, b in zip(got, want, strict=True)]
    assert all(error <= oracle.TOLERANCE[inputs[0].dtype] for error in errors), errors


def check_losses(device, dtype, own):
    x, weight, target = oracle.head_inputs(device, dtype)
    target[0, :4] = torch.tensor([0, 129, 130, 516])
    options = {"label_smoothing": 0.1, "z_loss": 0.01}
    class_weight = torch.rand(517).to(device)
    group = {"process_group": dist.group.WORLD}

    def linear(**settings):
        return lambda x, w: llmc_torch.linear_cross_entropy(
            x, w, target, class_weight=class_weight, **options, **group, **settings
        )

    def whole(x, w):
        return oracle.loss(x @ w.T, target, class_weight, **options)

    functions = [linear(), linear(mode="lean"), linear(shard_sizes=SIZES)]
    if device == "cpu":
        functions.append(torch.compile(functions[-1], fullgraph=True, backend="aot_eager"))
    for function in functions:
        compare(function, whole, [x, weight], own, [None, 0])
    compare(
        lambda x, w: llmc_torch.linear_logprobs_entropy(x, w, target, **group),
        lambda x, w: oracle.logprobs_entropy(x @ w.T, target),
        [x, weight],
        own,
        [None, 0],
    )
    compare(
        lambda z: llmc_torch.cross_entropy(z, target, axis=-1, **options, **group),
        lambda z: oracle.loss(z, target, **options),
        [(x @ weight.T).detach().requires_grad_()],
        own,
        [-1],
    )
    with pytest.raises(ValueError, match="shard_sizes"):
        linear(shard_sizes=SIZES)(x, weight)


def run_rank(rank, device, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, rank)
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16):
        check_losses(device, dtype, (sum(SIZES[:rank]), SIZES[rank]))
    dist.destroy_process_group()


def test_two_uneven_shards(device, tmp_path):
    torch.multiprocessing.spawn(run_rank, (device, tmp_path / "store"), nprocs=2)
