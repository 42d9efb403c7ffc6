"""The structs and constants of llmc/ops.h."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_void_p,
    sizeof,
)
from typing import Any

import torch

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
REDUCTIONS = {"mean": 0, "sum": 1, "none": 2}
MODES = {"fused": 0, "lean": 1}
SAVED_ROW_BYTES = 32
WORKSPACE_ALIGNMENT = 256

AllGather = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Sized(Structure):
    """A struct that starts with its own size."""

    _fields_ = _fields((c_size_t, "size"))

    def __init__(self, **fields: Any) -> None:
        super().__init__(sizeof(self), **fields)


class Error(Structure):
    _fields_ = _fields((c_char * 1024, "message"))


class DeviceOptions(Sized):
    _fields_ = _fields((c_int32, "index"), (c_bool, "portable tf32"))


class Context(Sized):
    _fields_ = _fields((c_void_p, "device stream workspace"), (c_size_t, "workspace_bytes"))


class Upstream(Structure):
    _fields_ = _fields((c_void_p, "values"), (c_int64, "stride"))


class VocabularyShards(Sized):
    _fields_ = _fields(
        (c_int32, "rank ranks"),
        (POINTER(c_int64), "bounds"),
        (AllGather, "all_gather"),
        (c_void_p, "user"),
    )


class Loss(Sized):
    _fields_ = _fields(
        (c_int64, "rows"),
        (c_void_p, "labels"),
        (c_int64, "shift sequence_length ignore_index"),
        (c_bool, "has_ignore_index"),
        (c_int, "reduction"),
        (c_float, "denominator label_smoothing z_loss softcap temperature"),
        (c_void_p, "class_weights"),
        (POINTER(VocabularyShards), "shards"),
        (c_void_p, "loss log_probability entropy log_sum_exp predicted accuracy"),
        (Upstream, "loss_upstream log_probability_upstream entropy_upstream log_sum_exp_upstream"),
        (c_void_p, "saved"),
        (c_bool, "reuse_saved"),
        (c_void_p, "token_weights"),
        (c_bool, "token_scaling"),
    )


class LinearLogits(Sized):
    _fields_ = _fields(
        (c_int, "dtype mode"),
        (c_int64, "vocabulary width"),
        (c_void_p, "x weight bias dx dweight dbias"),
        (c_int, "dx_dtype dweight_dtype"),
        (c_int64, "x_stride weight_stride dx_stride dweight_stride"),
        (c_bool, "accumulate"),
        (c_float, "filter_eps"),
        (c_size_t, "workspace_limit"),
        (c_int64, "counted_rows_bound"),
    )


class Scaling(Sized):
    _fields_ = _fields(
        (c_int64, "count"),
        (c_int, "gradient_dtype out_dtype"),
        (c_void_p, "gradient upstream out"),
    )


class StoredLogits(Sized):
    _fields_ = _fields(
        (c_int, "dtype"),
        (c_int64, "vocabulary"),
        (c_void_p, "logits dlogits soft_labels"),
        (c_int64, "logits_stride dlogits_stride soft_labels_stride"),
        (c_bool, "probabilities"),
    )


class Softmax(Sized):
    _fields_ = _fields(
        (c_int, "dtype"),
        (c_int64, "batch heads queries keys"),
        (c_float, "scale"),
        (c_bool, "causal"),
        (c_void_p, "mask"),
        (c_int64, "mask_batch_stride mask_head_stride mask_query_stride"),
        (c_void_p, "scores probabilities dprobabilities dscores"),
        (c_void_p, "offset offset_probabilities doffset"),
    )


class Heads(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "batch_stride token_stride head_stride"))


class Attention(Sized):
    _fields_ = _fields(
        (c_int, "dtype"),
        (c_int64, "batch query_length key_length heads kv_heads head_size"),
        (c_float, "scale"),
        (c_void_p, "key_mask document_starts"),
        (Heads, "q k v out"),
        (c_void_p, "log_sum_exp"),
        (Heads, "dout dq dk dv"),
        (c_int64, "window"),
        (c_bool, "forward_only"),
    )
