// The activations and their gradients in float64.
#include "dev/tests/ops/reference.h"

typedef struct curve {
    double value, slope;
} curve;

static curve gelu(double x) {
    double scale = sqrt(2 / M_PI), t = tanh(scale * (x + 0.044715 * x * x * x));
    return (curve){x * (1 + t) / 2,
                   (1 + t) / 2 + x * (1 - t * t) * scale * (1 + 3 * 0.044715 * x * x) / 2};
}

static curve silu(double x) {
    double sigmoid = 1 / (1 + exp(-x));
    return (curve){x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))};
}

static curve gate_of(llmc_activation activation, double x) {
    return activation == LLMC_ACTIVATION_GEGLU ? gelu(x) : silu(x);
}

const char *op_activation_name(llmc_activation activation) {
    static const char *const NAMES[] = {"plain", "gelu", "swiglu", "geglu"};
    return NAMES[activation];
}

int64_t op_preactivation_width(llmc_activation activation, int64_t width) {
    return llmc_is_gated(activation) ? 2 * width : width;
}

double *op_activate(op_suite *suite, llmc_activation activation, const op_tensor *preactivation) {
    int64_t rows = preactivation->rows, wide = preactivation->columns;
    int64_t hidden = wide / op_preactivation_width(activation, 1);
    double *activated = op_doubles(suite, rows * hidden);
#pragma omp parallel for if (rows * hidden > OP_PARALLEL_WORK / 4)
    for (int64_t row = 0; row < rows; row++) {
        const double *x = preactivation->values + row * wide;
        for (int64_t i = 0; i < hidden; i++) {
            activated[row * hidden + i] = activation == LLMC_ACTIVATION_GELU
                                              ? gelu(x[i]).value
                                              : gate_of(activation, x[i]).value * x[hidden + i];
        }
    }
    return activated;
}

double *op_activate_backward(op_suite *suite, llmc_activation activation,
                             const op_tensor *preactivation, const double *dactivated) {
    int64_t rows = preactivation->rows, wide = preactivation->columns;
    int64_t hidden = wide / op_preactivation_width(activation, 1);
    double *gradient = op_doubles(suite, rows * wide);
#pragma omp parallel for if (rows * hidden > OP_PARALLEL_WORK / 4)
    for (int64_t row = 0; row < rows; row++) {
        const double *x = preactivation->values + row * wide, *dy = dactivated + row * hidden;
        double *dx = gradient + row * wide;
        for (int64_t i = 0; i < hidden; i++) {
            if (activation == LLMC_ACTIVATION_GELU) {
                dx[i] = dy[i] * gelu(x[i]).slope;
            } else {
                curve gate = gate_of(activation, x[i]);
                dx[i] = dy[i] * gate.slope * x[hidden + i];
                dx[hidden + i] = dy[i] * gate.value;
            }
        }
    }
    return gradient;
}
