"""Tensors that are not plain memory, in every argument: computed rightly, or refused by name."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

import llmc_torch
import oracle


def calls():
    """Each function, with every tensor that it takes."""
    x, weight, target = oracle.head_inputs("cpu", rows=(2, 5), vocabulary=16, width=16)
    head = {"x": x, "weight": weight, "target": target, "bias": oracle.random(16, device="cpu")}
    weights = {"class_weight": torch.rand(16), "token_weight": torch.rand(2, 5)}
    q, k, v = (oracle.random(2, 5, 1, 16, device="cpu") for _ in range(3))
    hidden = torch.rand(2, 5) < 0.3
    return [
        (llmc_torch.linear_cross_entropy, head | weights),
        (llmc_torch.linear_logprobs_entropy, head),
        (
            llmc_torch.cross_entropy,
            {"logits": x, "target": x.detach().abs(), "weight": torch.rand(5)},
        ),
        (
            llmc_torch.scaled_masked_softmax,
            {"scores": x, "mask": hidden[..., None], "offset": torch.randn(x.shape[0])},
        ),
        (llmc_torch.causal_attention, {"q": q, "k": k, "v": v, "key_mask": hidden}),
    ]


def each_argument():
    return [(function, tensors, name) for function, tensors in calls() for name in tensors]


def results(function, tensors, name=None, wrap=None):
    def wrapped(*values):
        pairs = zip(tensors, values, strict=True)
        return function(**{key: wrap(value) if key == name else value for key, value in pairs})

    return oracle.evaluate(wrapped, list(tensors.values()))


class Pending(torch.autograd.Function):
    """Wraps a tensor as a functional collective wraps its result."""

    @staticmethod
    def forward(ctx, tensor):
        return AsyncCollectiveTensor(tensor.detach())

    @staticmethod
    def backward(ctx, upstream):
        return upstream


class Tagged(torch.Tensor):
    pass


class Opaque(torch.Tensor):
    """A wrapper with no memory, which knows no operator."""

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


WRAPPERS = {
    "a collective's result": Pending.apply,
    "a plain subclass": lambda tensor: tensor.as_subclass(Tagged),
    "a negative view": lambda t: torch._neg_view(-t) if t.is_floating_point() else t,
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_computed_rightly(kind):
    for function, tensors, name in each_argument():
        got, want = results(function, tensors, name, WRAPPERS[kind]), results(function, tensors)
        assert all(map(torch.equal, got, want)), (function.__name__, name)


@pytest.mark.parametrize("kind", ["a collective's result", "a negative view"])
def test_as_the_upstream_gradient(kind):
    for function, tensors in calls():
        output = oracle.as_tuple(function(**tensors))[0]
        upstream, leaf = torch.randn_like(output), next(iter(tensors.values()))
        (want,) = torch.autograd.grad(output, leaf, upstream, retain_graph=True)
        (got,) = torch.autograd.grad(output, leaf, WRAPPERS[kind](upstream))
        assert torch.equal(got, want), function.__name__


def test_a_dtensor_is_refused_by_name(mesh):
    for function, tensors, name in each_argument():
        with pytest.raises(TypeError, match=f"{name} is a DTensor.*full_tensor"):
            function(**tensors | {name: DTensor.from_local(tensors[name], mesh)})


def test_an_unknown_wrapper_is_refused_by_name():
    for function, tensors, name in each_argument():
        opaque = Opaque._make_wrapper_subclass(
            Opaque, tensors[name].shape, dtype=tensors[name].dtype
        )
        with pytest.raises(TypeError, match="Opaque"):
            function(**tensors | {name: opaque})


def test_a_freed_tensor_is_not_read_as_absent():
    function, tensors = calls()[0]
    tensors["bias"].untyped_storage().resize_(0)  # as FSDP leaves a parameter that it has resharded
    with pytest.raises(ValueError, match="holds no memory"):
        function(**tensors)
