import pytest
import torch
import torch.nn.functional as F

import llmc_torch
import oracle
from llmc_torch import linear_cross_entropy, linear_logprobs_entropy
from oracle import TOLERANCE, assert_matches, error, head_inputs

MODES = pytest.mark.parametrize("mode", ["fused", "lean"])
REDUCTIONS = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
EVERYTHING = {
    "label_smoothing": 0.1,
    "z_loss": 0.01,
    "softcap": 5.0,
    "temperature": 0.7,
    "shift": 2,
}


def check(inputs, target, tolerance=None, settings=(), **options):
    """`settings` change how the loss is found, and `options` what it is."""
    assert_matches(
        lambda x, w, *bias: linear_cross_entropy(x, w, target, *bias, **dict(settings), **options),
        lambda *tensors: oracle.loss(F.linear(*tensors), target, **options),
        inputs,
        tolerance,
    )


@MODES
@REDUCTIONS
@pytest.mark.parametrize("portable", [False, True])
def test_plain_loss(device, dtype, mode, reduction, portable):
    x, weight, target = head_inputs(device, dtype)
    check([x, weight], target, settings={"mode": mode, "portable": portable}, reduction=reduction)


@pytest.mark.parametrize("name", EVERYTHING)
def test_each_option(device, name):
    x, weight, target = head_inputs(device)
    check([x, weight], target, **{name: EVERYTHING[name]})


@MODES
@REDUCTIONS
def test_all_options_together(device, dtype, mode, reduction):
    x, weight, target = head_inputs(device, dtype)
    bias = oracle.random(len(weight), device=device, dtype=dtype)
    options = {"class_weight": torch.rand(len(weight), device=device), "ignore_index": 0}
    options.update(EVERYTHING, reduction=reduction)
    check([x, weight, bias], target.clamp(min=0), settings={"mode": mode}, **options)


@MODES
@REDUCTIONS
@pytest.mark.parametrize("scaling", [False, True])
def test_token_weights_and_scaling(device, dtype, mode, reduction, scaling):
    x, weight, target = head_inputs(device, dtype)
    token_weight = 256 * torch.randn(target.shape, device=device)  # keeps fp16's gradients normal
    options = {"token_weight": token_weight, "token_scaling": scaling}
    options.update(reduction=reduction, shift=1, z_loss=0.01)
    assert_matches(
        lambda x, w: linear_cross_entropy(x, w, target, mode=mode, **options),
        lambda x, w: oracle.weighted_loss(x @ w.T, target, **options),
        [x, weight],
    )


def test_weighted_tokens_need_no_matmul_in_backward(device):
    x, weight, target = head_inputs(device)
    loss = linear_cross_entropy(x, weight, target, token_weight=target > 9, token_scaling=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    names = {event.name for event in profile.events()}
    assert any("linear_loss" in name for name in names)
    assert "llmc::linear_loss_backward" not in names


def test_entropy_is_differentiable(device):
    x, weight, target = head_inputs(device)
    assert_matches(
        lambda x, w: linear_cross_entropy(x, w, target, return_entropy=True)[::4],
        lambda x, w: (oracle.loss(x @ w.T, target), oracle.logprobs_entropy(x @ w.T, target)[1]),
        [x, weight],
    )


@MODES
@pytest.mark.parametrize("trained", [0, 1, 2], ids=["x", "weight", "bias"])
def test_one_gradient_alone(device, mode, trained):
    x, weight, target = head_inputs(device)
    inputs = [x, weight, oracle.random(len(weight), device=device)]
    inputs = [tensor.requires_grad_(at == trained) for at, tensor in enumerate(inputs)]
    check(inputs, target, settings={"mode": mode})


def test_no_grad(device):
    x, weight, target = head_inputs(device)
    with torch.no_grad():
        loss = linear_cross_entropy(x, weight, target.int())
    assert not loss.requires_grad
    assert error(loss, oracle.loss(x.double() @ weight.double().T, target)) < 1e-6


@pytest.mark.parametrize("rows", [(), (1,), (2, 3, 4)])
def test_leading_shapes(device, rows):
    x, weight, target = head_inputs(device, rows=rows, vocabulary=11, width=5)
    check([x, weight], target.clamp(min=0), reduction="none")


@MODES
def test_strided_inputs_with_nan_between_rows(device, dtype, mode):
    x, weight, target = head_inputs(device, dtype)
    x, weight = (F.pad(t.detach(), (1, 2), value=torch.nan)[..., 1:-2] for t in (x, weight))
    target = torch.stack([target, target + 1], -1)[..., 0]
    check([x.requires_grad_(), weight.requires_grad_()], target, settings={"mode": mode})


def test_transposed_weight_and_repeated_rows(device):
    x, weight, target = head_inputs(device, rows=(9,))
    x, weight = x.detach()[:1].expand(9, -1), weight.detach().T.contiguous().T
    check([x.requires_grad_(), weight.requires_grad_()], target)


@pytest.mark.parametrize("workspace_mib", [3, 16])
def test_the_weights_gradient_waits_for_backward_unless_its_sum_fits(
    device, workspace_mib, monkeypatch
):
    x, weight, target = head_inputs(device, torch.bfloat16, rows=(300,), vocabulary=6001, width=136)
    calls, compute = [], llmc_torch._head._describe
    monkeypatch.setattr(
        llmc_torch._head, "_describe", lambda *a: calls.append("dweight" in a[2]) or compute(*a)
    )
    check([x, weight], target, settings={"workspace_mib": workspace_mib})
    # A GPU makes a bf16 gradient in the forward call even then, without the whole fp32 sum.
    assert calls == ([False, True] if workspace_mib == 3 and device == "cpu" else [True])


@pytest.mark.parametrize("workspace_mib", [24, 40, 200])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_workspace_mib_bounds_the_peak(gpu, workspace_mib, reduction):
    x, weight, target = head_inputs(gpu, torch.bfloat16, rows=(5000,), vocabulary=32001, width=256)
    torch.cuda.reset_peak_memory_stats()
    loss = linear_cross_entropy(x, weight, target, reduction=reduction, workspace_mib=workspace_mib)
    gradients = torch.autograd.grad(loss.sum(), (x, weight))
    bytes_ = torch.cuda.memory_stats()
    extra = bytes_["requested_bytes.all.peak"] - bytes_["requested_bytes.all.current"]
    assert len(gradients) == 2 and extra <= workspace_mib * 2**20 + 2**16


def test_a_large_portable_call_skips_ignored_rows_unaided(gpu):
    x, weight, target = head_inputs(gpu, torch.bfloat16, rows=(8192,), vocabulary=32001, width=512)
    target[torch.arange(8192, device=gpu) % 8 != 0] = -100

    def gradients(**settings):
        loss = linear_cross_entropy(x, weight, target, portable=True, **settings)
        return torch.autograd.grad(loss, (x, weight))

    def launches_of_the_first_matmul(**settings):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            gradients(workspace_mib=256, **settings)
        return sum("exponent_kernel" in event.name for event in profile.events())

    check([x, weight], target, settings={"portable": True})
    assert (
        launches_of_the_first_matmul() == 2 < launches_of_the_first_matmul(counted_rows_bound=8192)
    )


def test_a_bound_on_the_counted_rows_and_a_tiny_filter_change_nothing(device):
    x, weight, target = head_inputs(device, torch.bfloat16)
    bound = int((target >= 0).sum())
    check([x, weight], target, settings={"counted_rows_bound": bound, "portable": True})
    check([x, weight], target, settings={"filter_eps": 1e-12, "mode": "lean"})


@REDUCTIONS
def test_log_sum_exp_is_differentiable(device, reduction):
    x, weight, target = head_inputs(device)
    assert_matches(
        lambda x, w: linear_cross_entropy(x, w, target, reduction=reduction, return_lse=True)[:2],
        lambda x, w: (
            oracle.loss(x @ w.T, target, reduction=reduction),
            (x @ w.T).logsumexp(-1) * (target >= 0),
        ),
        [x, weight],
    )


def test_predictions_and_accuracy(device):
    x, weight, target = head_inputs(device)
    best = (x.double() @ weight.double().T).argmax(-1)
    target[0] = best[0]
    out = linear_cross_entropy(x, weight, target, return_predicted=True, return_accuracy=True)
    assert out.lse is None and out.loss.requires_grad and not out.accuracy.requires_grad
    assert torch.equal(out.predicted, best.masked_fill(target < 0, -1))
    assert out.accuracy.item() == pytest.approx(float((best == target).sum() / (target >= 0).sum()))


@MODES
@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(0, 2)], ids=str)
def test_logprobs_and_entropy(device, dtype, mode, used):
    x, weight, target = head_inputs(device, dtype)
    assert_matches(
        lambda x, w: linear_logprobs_entropy(x, w, target, 1.3, mode=mode)[used],
        lambda x, w: oracle.logprobs_entropy(x @ w.T, target, temperature=1.3)[used],
        [x, weight],
    )


@MODES
def test_all_labels_ignored(device, dtype, mode):
    x, weight, target = head_inputs(device, dtype)
    loss = linear_cross_entropy(x, weight, torch.full_like(target, -100), mode=mode)
    loss.backward()
    assert loss.item() == 0 and not x.grad.any() and not weight.grad.any()


def test_a_broadcast_upstream(device):
    x, weight, target = head_inputs(device)
    assert_matches(
        lambda x, w: linear_cross_entropy(x, w, target, reduction="none").sum(),
        lambda x, w: oracle.loss(x @ w.T, target, reduction="sum"),
        [x, weight],
    )


def test_the_upstream_is_not_rounded_to_bf16(device):
    x, weight, target = head_inputs(device, torch.bfloat16)
    factor = 1 + 2**-8  # halfway between two bf16 values
    (dx,) = torch.autograd.grad(linear_cross_entropy(x, weight, target) * factor, x)
    (plain,) = torch.autograd.grad(linear_cross_entropy(x, weight, target), x)
    assert torch.equal(dx, (plain.float() * factor).bfloat16())


@MODES
def test_small_fp16_gradients_survive_under_a_loss_scale(device, mode):
    x, weight, target = head_inputs(device, torch.float16, rows=(2048,), vocabulary=130)
    weight = (weight.detach() / 256).requires_grad_()
    assert_matches(
        lambda x, w: linear_cross_entropy(x, w, target, mode=mode) * 65536,
        lambda x, w: oracle.loss(x @ w.T, target) * 65536,
        [x, weight],
    )


@MODES
def test_a_second_backward_is_right(device, dtype, mode):
    x, weight, target = head_inputs(device, dtype)
    loss = linear_cross_entropy(x, weight, target, mode=mode) * 3
    first = torch.autograd.grad(loss, (x, weight), retain_graph=True)
    second = torch.autograd.grad(loss, (x, weight))
    assert all(map(torch.equal, first, second))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_the_last_backward_scales_the_gradients_in_place(device):
    x, weight, target = head_inputs(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = linear_cross_entropy(x, weight, target)
    gradients = torch.autograd.grad(loss, (x, weight))
    assert [g.data_ptr() for g in gradients] == [tensor.data_ptr() for tensor in saved]


@MODES
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_fp32_weights_an_unrounded_gradient(device, mode, x_dtype):
    x, weight, target = head_inputs(device, torch.bfloat16)
    x, weight = x.detach().to(x_dtype).requires_grad_(), weight.detach().float().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        loss = linear_cross_entropy(x, weight, target, mode=mode)
    loss.backward()
    assert loss.dtype == torch.float32
    assert (weight.grad != weight.grad.bfloat16()).float().mean() > 0.9
    exact = oracle.in_float64([x, weight])
    oracle.loss(exact[0] @ exact[1].T, target).backward()
    assert error(x.grad, exact[0].grad) < TOLERANCE[torch.bfloat16]
    assert error(weight.grad, exact[1].grad) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("label", [517, -1])
def test_a_label_out_of_range(device, label):
    x, weight, target = head_inputs(device)
    target[1, 5] = label
    with pytest.raises(ValueError, match="label"):
        linear_cross_entropy(x, weight, target)
        llmc_torch.check_labels()
    llmc_torch.check_labels()


def test_a_later_call_reports_a_label_out_of_range(gpu):
    x, weight, target = head_inputs(gpu)
    assert linear_cross_entropy(x, weight, target + 1000).isnan()
    with pytest.raises(ValueError, match="label"):
        linear_cross_entropy(x, weight, target)


@pytest.mark.parametrize(
    ("change", "exception", "message"),
    [
        ({"x": torch.ones(3, 37, 63)}, ValueError, "width"),
        ({"x": torch.ones(3, 37, 64).double()}, TypeError, "x must be float32"),
        ({"x": torch.ones(3, 37, 64).half()}, TypeError, "one type"),
        ({"weight": torch.ones(517, 64, device="meta")}, ValueError, "share a device"),
        ({"weight": torch.ones(0, 64)}, ValueError, "vocabulary"),
        ({"target": torch.zeros(111).long()}, ValueError, "target must have shape"),
        ({"target": torch.zeros(3, 37)}, TypeError, "class indices"),
        ({"bias": torch.ones(516)}, ValueError, "bias"),
        ({"class_weight": torch.ones(516)}, ValueError, "class weights"),
        ({"class_weight": torch.ones(517, requires_grad=True)}, ValueError, "no gradient"),
        ({"token_weight": torch.ones(37)}, ValueError, "token_weight must have shape"),
        ({"token_weight": torch.ones(3, 37, requires_grad=True)}, ValueError, "no gradient"),
        ({"reduction": "max"}, ValueError, "reduction"),
        ({"mode": "quick"}, ValueError, "mode"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"temperature": 1e-60}, ValueError, "temperature"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"softcap": 1e-60}, ValueError, "softcap"),
        ({"label_smoothing": 1.5}, ValueError, "smoothing"),
        ({"z_loss": -1}, ValueError, "z.loss"),
        ({"shift": -1}, ValueError, "shift"),
        ({"workspace_mib": 0}, ValueError, "workspace_mib"),
        ({"shard_sizes": [517]}, ValueError, "process_group"),
    ],
)
def test_wrong_calls(change, exception, message):
    arguments = dict(zip(("x", "weight", "target"), head_inputs("cpu"), strict=True))
    with pytest.raises(exception, match=message):
        linear_cross_entropy(**arguments | change)
