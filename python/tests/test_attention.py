from functools import partial

import pytest
import torch
import torch.nn.functional as F

import oracle
from llmc_torch import causal_attention
from oracle import TOLERANCE, assert_matches, random

PATHS = pytest.mark.parametrize("portable", [False, True])


def qkv(device, dtype=torch.float32, queries=70, keys=70, heads=4, kv_heads=2, size=64):
    shapes = [(queries, heads), (keys, kv_heads), (keys, kv_heads)]
    return [random(2, *shape, size, device=device, dtype=dtype) for shape in shapes]


def check(inputs, portable=False, **options):
    ours = partial(causal_attention, portable=portable, **options)
    # Tensor cores also round the probabilities and their gradient.
    tolerance = 2 * TOLERANCE[inputs[0].dtype]
    assert_matches(ours, partial(oracle.attention, **options), inputs, tolerance)


@PATHS
@pytest.mark.parametrize("size", [40, 64, 128, 256])
@pytest.mark.parametrize(("queries", "keys"), [(129, 129), (1, 66), (70, 200)])
def test_shapes(device, dtype, portable, size, queries, keys):
    check(qkv(device, dtype, queries, keys, size=size), portable)


@PATHS
@pytest.mark.parametrize("queries", [200, 90])
def test_padding_and_documents(device, dtype, portable, queries):
    at = torch.arange(200, device=device)
    key_mask = torch.stack([at < 130, at % 7 == 3])
    document_ids = torch.stack([at // 150, at // 33])
    inputs = qkv(device, dtype, queries, 200)
    check(inputs, portable, key_mask=key_mask, scale=0.1)
    check(inputs, portable, document_ids=document_ids)
    check(inputs, portable, key_mask=key_mask, document_ids=document_ids)
    check(inputs, portable, window=70)
    check(inputs, portable, key_mask=key_mask, document_ids=document_ids, window=20)


def test_an_id_that_returns_starts_a_new_document(device):
    inputs, runs = qkv(device), torch.arange(70, device=device).expand(2, 70) // 9
    got = causal_attention(*inputs, document_ids=runs % 2)
    assert torch.equal(got, causal_attention(*inputs, document_ids=runs))


def test_views_of_a_packed_projection_and_of_heads_first(device, dtype):
    check(random(2, 70, 8, 64, device=device, dtype=dtype).split([4, 2, 2], 2))
    check([random(2, 3, 70, 64, device=device, dtype=dtype).transpose(1, 2) for _ in range(3)])


def test_a_broadcast_upstream(device):
    assert_matches(
        lambda *inputs: causal_attention(*inputs).sum((0, 2)),
        lambda *inputs: oracle.attention(*inputs).sum((0, 2)),
        qkv(device),
    )


@pytest.mark.parametrize("empty", ["queries", "heads"])
def test_keys_with_no_queries_get_zero_gradients(device, empty):
    q, k, v = qkv(device, **{empty: 0})
    for gradient in torch.autograd.grad(causal_attention(q, k, v).sum(), (k, v)):
        assert torch.equal(gradient, torch.zeros_like(k))


def test_autocast(device):
    inputs = qkv(device)
    with torch.autocast(device, torch.bfloat16):
        out = causal_attention(*inputs)
    assert torch.equal(out, causal_attention(*(tensor.bfloat16() for tensor in inputs)))
    rounded = [tensor.bfloat16().double() for tensor in inputs]
    assert oracle.error(out, oracle.attention(*rounded)) < TOLERANCE[torch.bfloat16]


def torch_attention(*inputs):
    heads_first = [tensor.transpose(1, 2) for tensor in inputs]
    out = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


@PATHS
@pytest.mark.parametrize(("length", "size"), [(67, 64), (1024, 64), (515, 128)])
def test_bf16_error_is_at_most_twice_that_of_torch(device, portable, length, size):
    inputs = qkv(device, torch.bfloat16, length, length, size=size)
    ours = oracle.errors(partial(causal_attention, portable=portable), oracle.attention, inputs)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        theirs = oracle.errors(torch_attention, oracle.attention, inputs)
    assert all(a <= 2 * b for a, b in zip(ours, theirs, strict=True)), (ours, theirs)


def test_wrong_calls():
    q, k, v = qkv("cpu")
    with pytest.raises(ValueError, match="q must be"):
        causal_attention(q, k, v[..., :32])
    with pytest.raises(ValueError, match="heads"):
        causal_attention(q[:, :, :3], k, v)
    with pytest.raises(ValueError, match="length"):
        causal_attention(q, k[:, :5], v[:, :5])
    with pytest.raises(ValueError, match="scale"):
        causal_attention(q, k, v, scale=1e-60)
    with pytest.raises(ValueError, match="window"):
        causal_attention(q, k, v, window=0)
    with pytest.raises(TypeError, match="one type"):
        causal_attention(q, k.half(), v)
    with pytest.raises(TypeError, match="True hides"):
        causal_attention(q, k, v, key_mask=torch.ones(2, 70).long())
    with pytest.raises(ValueError, match="document_ids"):
        causal_attention(q, k, v, document_ids=torch.ones(70).long())
