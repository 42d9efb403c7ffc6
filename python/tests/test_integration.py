"""Every operation under torch.compile, export, checkpointing, threads, streams and CUDA graphs."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import llmc_torch
import oracle
from llmc_torch._library import Call


def everything(x, weight, target):
    heads = x.unflatten(-1, (1, 64))
    x = llmc_torch.causal_attention(
        heads, heads * 0.5, heads, document_ids=target < 0, window=5
    ).flatten(2)
    x = x + llmc_torch.scaled_masked_softmax(x, (target < 0)[..., None], 2.0, True, x[:, 0, 0])
    fused = llmc_torch.linear_cross_entropy(x, weight, target, shift=1, return_accuracy=True)
    lean = llmc_torch.linear_cross_entropy(x, weight, target, token_weight=target % 3, mode="lean")
    logprobs, entropy = llmc_torch.linear_logprobs_entropy(x, weight.detach(), target, 0.8)
    stored = llmc_torch.cross_entropy(x * 2, target % 64, axis=-1, inplace_backward=True)
    return fused.loss + lean + (logprobs + entropy).mean() + stored


def step(function, x, weight, target):
    loss = function(x, weight, target)
    return [loss.detach(), *torch.autograd.grad(loss, (x, weight))]


def assert_same(got, want, tolerance=0.0):
    errors = [oracle.error(a, b.double()) for a, b in zip(got, want, strict=True)]
    assert all(error <= tolerance for error in errors), errors


@pytest.mark.parametrize("autocast", [False, True])
def test_compiles_with_no_graph_break(device, autocast):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    for rows in [(3, 37)] if autocast else [(3, 37), (2, 20)]:  # the second makes shapes dynamic
        inputs = oracle.head_inputs(device, rows=rows)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            losses = [function(*inputs) for function in (compiled, everything)]
        got, want = ([loss, *torch.autograd.grad(loss, inputs[:2])] for loss in losses)
        assert_same(got, want, 1e-6)


def test_inductor():
    torch.compiler.reset()
    inputs = oracle.head_inputs("cpu")
    compiled = torch.compile(everything, fullgraph=True)
    assert_same(step(compiled, *inputs), step(everything, *inputs), 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    x, weight, target = oracle.head_inputs(device)
    loss = checkpoint(everything, x, weight, target, use_reentrant=reentrant)
    loss.backward()
    assert_same([loss, x.grad, weight.grad], step(everything, x, weight, target))


def test_inference_mode(device):
    inputs = oracle.head_inputs(device)
    with torch.inference_mode():
        got = everything(*inputs)
    assert_same([got], [everything(*inputs)], 1e-6)


def test_second_derivatives_are_refused(device):
    x, weight, target = oracle.head_inputs(device)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(everything(x, weight, target), x, create_graph=True)


def test_forward_mode_derivatives_are_refused():
    x, weight, target = (tensor.detach() for tensor in oracle.head_inputs("cpu"))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: llmc_torch.linear_cross_entropy(x, weight, target), (x,), (x,))


class Everything(torch.nn.Module):
    def forward(self, x, weight, target):
        return everything(x, weight, target)


@pytest.mark.parametrize("traced_with_gradients", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_has_gradients(device, traced_with_gradients, strict):
    inputs = oracle.head_inputs(device)
    example = inputs if traced_with_gradients else tuple(tensor.detach() for tensor in inputs)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Everything(), example, strict=strict), file)
    exported = torch.export.load(file).module()
    assert_same(step(exported, *inputs), step(everything, *inputs), 1e-6)


def test_threads(device):
    inputs = oracle.head_inputs(device)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: step(everything, *inputs), range(6)))
    for result in results:
        assert_same(result, results[0])


def test_a_cuda_device_that_cannot_be_opened_is_explained():
    with pytest.raises(RuntimeError, match=r"cannot run on cuda:99: .*nvcc"):
        Call(torch.device("cuda", 99)).run("llmc_synchronize")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_graph_captured_on_a_side_stream_follows_new_inputs(gpu, dtype):
    """Capture also fails on any host synchronization, or work on another stream."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    inputs, fresh = oracle.head_inputs(gpu, dtype), oracle.head_inputs(gpu, dtype)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(everything, *inputs)
    with torch.cuda.graph(graph, stream=stream):
        outputs = step(everything, *inputs)
    for tensor, values in zip(inputs, fresh, strict=True):
        tensor.detach().copy_(values.detach())
    graph.replay()
    assert_same(outputs, step(everything, *fresh))


def test_lean_memory_does_not_grow_with_the_vocabulary(gpu):
    x = torch.randn(4096, 512, device=gpu, dtype=torch.bfloat16, requires_grad=True)
    weight = (torch.randn(100000, 512, device=gpu) / 20).bfloat16().requires_grad_()
    target = torch.randint(100000, (4096,), device=gpu)
    torch.cuda.reset_peak_memory_stats()
    llmc_torch.linear_cross_entropy(x, weight, target, workspace_mib=64).backward()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 67 * 2**20
