// A block's four linear layers in FP8: where their operands lie, and what casts each.
//
//     layer        its input is cast by         its output's gradient is cast by
//     qkv          the norm                     a pass of its own
//     projection   a pass of its own            the norm after it
//     up           the norm                     the down layer, with the activation's gradient
//     down         the up layer's activation    the norm after it, unless that is the final one
//
// An FP8 tensor takes half of the buffer that holds it in bf16 while the model is validated.
#include "llmc/model/internal.h"

enum { QKV, PROJECTION, UP, DOWN };

// The scales of a layer's operands, 16 bytes apart.
typedef struct layer_scales {
    float in[4], weight[4], dout[4];
} layer_scales;

typedef struct layer {
    int64_t block;
    int kind;
} layer;

static layer layer_of(const llmc_parameter *weight) {
    return (layer){weight->info.layer, llmc_linear_layer_of(weight->info.role)};
}

static const llmc_parameter *weight_of(const llmc_model *model, layer own) {
    return llmc_parameters_of(model, own.block)[llmc_linear_layers[own.kind].weight];
}

static layer_scales *scales_of(const llmc_model *model, layer own) {
    return (layer_scales *)model->fp8_scales + own.block * LLMC_BLOCK_LAYERS + own.kind;
}

int64_t llmc_fp8_scales_bytes(const llmc_model *model) {
    return model->config.layers * LLMC_BLOCK_LAYERS * (int64_t)sizeof(layer_scales);
}

// A gradient that is C wide beside the attention's output, or the gradient of qkv.
int64_t llmc_fp8_scratch_bytes(const llmc_model *model) {
    const llmc_config *config = &model->config;
    return model->pass.rows *
           llmc_max(config->width + llmc_q_width(config), llmc_qkv_width(config));
}

// ---- Where things lie

// The spare half of `activated` keeps casts for the backward pass, as far as they fit.
typedef struct kept_casts {
    void *attention, *weights[LLMC_BLOCK_LAYERS];
} kept_casts;

static void *carve_within(llmc_carver *carver, int64_t bytes, int64_t end) {
    return (int64_t)carver->used + bytes <= end ? llmc_carve(carver, bytes, 1) : NULL;
}

static kept_casts kept_by(const llmc_model *model, int64_t block) {
    kept_casts kept = {0};
    if (model->options.recompute != LLMC_RECOMPUTE_NOTHING) return kept; // all blocks share it
    int64_t rows = model->pass.rows, half = rows * model->config.mlp_width;
    llmc_carver carver = {model->blocks[block].activated, 0};
    llmc_carve(&carver, half, 1);
    for (int kind = QKV; kind <= DOWN; kind++) {
        const llmc_tensor_info *info = &weight_of(model, (layer){block, kind})->info;
        kept.weights[kind] = carve_within(&carver, info->rows * info->columns, 2 * half);
    }
    kept.attention = carve_within(&carver, rows * llmc_q_width(&model->config), 2 * half);
    return kept;
}

static llmc_fp8_matrix input_of(const llmc_model *model, layer own) {
    const llmc_block *block = &model->blocks[own.block];
    int64_t C = model->config.width, width = weight_of(model, own)->info.columns;
    llmc_fp8_matrix in = {block->activated, width, scales_of(model, own)->in};
    if (own.kind == QKV || own.kind == UP) { // row for row in place of the branch that it adds
        in.values = own.kind == QKV ? block->attention_norm.out : block->mlp_norm.out;
        in.stride = 2 * C;
    } else if (own.kind == PROJECTION) {
        in.values = kept_by(model, own.block).attention;
        if (!in.values) in.values = (char *)model->fp8_scratch + model->pass.rows * C;
    }
    return in;
}

static llmc_fp8_matrix dout_of(const llmc_model *model, layer own) {
    return (llmc_fp8_matrix){own.kind == UP ? model->dprojected : model->fp8_scratch,
                             weight_of(model, own)->info.rows, scales_of(model, own)->dout};
}

// ---- The norms

// The layer whose output's gradient is the norm's dx; `block` is -1 if there is none.
static layer layer_before_norm(const llmc_model *model, const llmc_parameter *weight) {
    llmc_tensor_role role = weight->info.role;
    int64_t block = weight->info.layer;
    if (role == LLMC_TENSOR_ATTENTION_OUT_NORM_WEIGHT) return (layer){block, PROJECTION};
    if (role == LLMC_TENSOR_MLP_OUT_NORM_WEIGHT) return (layer){block, DOWN};
    if (model->blocks[0].mlp_out.unnormed || block < 0) return (layer){-1, DOWN};
    return role == LLMC_TENSOR_MLP_NORM_WEIGHT ? (layer){block, PROJECTION}
                                               : (layer){block - 1, DOWN};
}

void llmc_fp8_join_norm(const llmc_model *model, const llmc_parameter *weight, llmc_norm *op) {
    llmc_tensor_role role = weight->info.role;
    if (role == LLMC_TENSOR_ATTENTION_NORM_WEIGHT || role == LLMC_TENSOR_MLP_NORM_WEIGHT) {
        int kind = role == LLMC_TENSOR_MLP_NORM_WEIGHT ? UP : QKV;
        op->out_fp8 = input_of(model, (layer){weight->info.layer, kind});
    }
    layer before = layer_before_norm(model, weight);
    if (before.block < 0) return;
    op->dx_fp8 = dout_of(model, before);
    op->dx_sums = weight_of(model, before)->bias->gradient;
}

// ---- The linear layers

static llmc_fp8_linear shape_of(const llmc_model *model, layer own) {
    const llmc_parameter *weight = weight_of(model, own);
    llmc_activation activation = llmc_family_of(&model->config)->activation;
    return (llmc_fp8_linear){.rows = model->pass.rows,
                             .inputs = weight->info.columns,
                             .outputs = weight->info.rows,
                             .after = own.kind == UP ? activation : LLMC_ACTIVATION_NONE,
                             .before = own.kind == DOWN ? activation : LLMC_ACTIVATION_NONE};
}

size_t llmc_fp8_workspace(const llmc_model *model, const llmc_device_info *target) {
    float placeholder; // sizing looks only at which pointers are set
    bool has_bias = weight_of(model, (layer){0, UP})->bias->info.rows > 0;
    int64_t bytes = 0;
    for (int kind = QKV; kind <= DOWN; kind++) {
        llmc_fp8_linear op = shape_of(model, (layer){0, kind});
        if (op.before && has_bias) op.dpreactivation_sums = &placeholder;
        bytes = llmc_max(bytes, (int64_t)llmc_sizing_for(target)->fp8_linear(target, &op));
    }
    return (size_t)bytes;
}

static llmc_fp8_linear linear_of(const llmc_model *model, layer own) {
    const llmc_parameter *weight = weight_of(model, own);
    layer up = {own.block, UP}, down = {own.block, DOWN};
    llmc_fp8_linear op = shape_of(model, own);
    op.in = input_of(model, own);
    op.weight = weight->weight;
    op.weight_unscale = scales_of(model, own)->weight;
    op.kept_weight = kept_by(model, own.block).weights[own.kind];
    op.bias = weight->bias->weight;
    op.dout = dout_of(model, own);
    op.dweight = weight->gradient;
    op.accumulate = model->micro_batches > 0;
    if (op.after) op.activated = input_of(model, down);
    if (op.before) {
        op.preactivation = model->blocks[own.block].up;
        op.dpreactivation = dout_of(model, up);
        op.dpreactivation_sums = weight_of(model, up)->bias->gradient;
    }
    return op;
}

// The projection's input, or the down layer's once more.
static llmc_status cast_input(llmc_model *model, layer own, const llmc_fp8_linear *op,
                              llmc_error *error) {
    llmc_fp8_cast cast = {.rows = op->rows,
                          .columns = op->inputs,
                          .x = op->before ? op->preactivation : model->blocks[own.block].attention,
                          .out = op->in,
                          .activation = op->before};
    return model->backend->fp8_cast(&model->context, &cast, error);
}

llmc_status llmc_fp8_forward(llmc_model *model, const llmc_parameter *weight, void *out,
                             llmc_error *error) {
    layer own = layer_of(weight);
    llmc_fp8_linear op = linear_of(model, own);
    op.out = out;
    if (own.kind == PROJECTION) LLMC_TRY(cast_input(model, own, &op, error));
    return model->backend->fp8_forward(&model->context, &op, error);
}

static bool lacks_input(const llmc_model *model, layer own) {
    int32_t level = model->options.recompute; // a recomputed block has made its activation again
    if (own.kind == PROJECTION) return !kept_by(model, own.block).attention;
    return own.kind == DOWN &&
           (level == LLMC_RECOMPUTE_ACTIVATION || level == LLMC_RECOMPUTE_NORMS);
}

static bool lacks_dout(const llmc_model *model, layer own) {
    bool follows_final_norm =
        own.block == model->config.layers - 1 && !model->blocks[0].mlp_out.unnormed;
    return own.kind == QKV || (own.kind == DOWN && follows_final_norm);
}

llmc_status llmc_fp8_backward(llmc_model *model, const llmc_parameter *weight, const void *dout,
                              void *din, llmc_error *error) {
    layer own = layer_of(weight);
    llmc_fp8_linear op = linear_of(model, own);
    op.din = din;
    if (op.dweight && lacks_input(model, own)) LLMC_TRY(cast_input(model, own, &op, error));
    if (lacks_dout(model, own)) {
        llmc_fp8_cast cast = {.rows = op.rows,
                              .columns = op.outputs,
                              .x = dout,
                              .is_gradient = true,
                              .out = op.dout,
                              .column_sums = weight->bias->gradient,
                              .accumulate = op.accumulate};
        LLMC_TRY(model->backend->fp8_cast(&model->context, &cast, error));
    }
    return model->backend->fp8_backward(&model->context, &op, error);
}

// ---- Probes

bool llmc_fp8_holds(llmc_probe probe) {
    return probe == LLMC_PROBE_ATTENTION_NORM || probe == LLMC_PROBE_MLP_NORM ||
           probe == LLMC_PROBE_MLP_ACTIVATED;
}

static float from_e4m3(uint8_t byte) {
    int exponent = byte >> 3 & 15, mantissa = byte & 7;
    if (exponent == 15 && mantissa == 7) return NAN;
    float size =
        exponent ? ldexpf((float)(8 + mantissa), exponent - 10) : ldexpf((float)mantissa, -9);
    return byte & 0x80 ? -size : size;
}

llmc_status llmc_fp8_read(llmc_model *model, llmc_probe probe, int64_t block, llmc_rows rows,
                          float *values, llmc_error *error) {
    int kind = probe == LLMC_PROBE_ATTENTION_NORM ? QKV : probe == LLMC_PROBE_MLP_NORM ? UP : DOWN;
    layer own = {block, kind};
    llmc_fp8_matrix in = input_of(model, own);
    int64_t width = weight_of(model, own)->info.columns;
    float unscale;
    LLMC_TRY(llmc_model_download(model, in.unscale, LLMC_F32, 1, &unscale, error));
    // The bytes arrive at the start of `values`, and are widened from the last one back.
    const uint8_t *bytes = (const uint8_t *)values;
    LLMC_TRY(model->backend->download(&model->context, values,
                                      (char *)in.values + rows.first * in.stride,
                                      (size_t)(rows.count * in.stride), error));
    for (int64_t i = rows.count * width - 1; i >= 0; i--)
        values[i] = unscale * from_e4m3(bytes[i / width * in.stride + i % width]);
    return LLMC_OK;
}
