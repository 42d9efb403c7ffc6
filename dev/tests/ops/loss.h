// What the loss cases, their lists and their reference share.
#ifndef LLMC_TESTS_OPS_LOSS_H
#define LLMC_TESTS_OPS_LOSS_H

#include "dev/tests/ops/suite.h"

// The outputs of llmc_loss. The first four can have an upstream gradient.
enum { LOSS, LOG_PROBABILITY, ENTROPY, LOG_SUM_EXP, PREDICTED, ACCURACY, LOSS_OUTPUTS };
enum { LOSS_UPSTREAMS = PREDICTED };
#define BIT(output) (1u << (output))
#define ALL_OUTPUTS (BIT(LOSS_OUTPUTS) - 1)
#define ALL_UPSTREAMS (BIT(LOSS_UPSTREAMS) - 1)

typedef enum loss_ignoring {
    IGNORE_AT_RANDOM,
    IGNORE_FIRST_ROWS,
    IGNORE_UNEVENLY, // ever more, down the rows
} loss_ignoring;

// Zeros mean: a mean loss, every gradient in fp32, and logits that are normal with deviation 1.5.
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): fields are in reading order
typedef struct loss_spec {
    const char *name;
    int64_t rows, vocabulary;
    int64_t width; // 0: stored logits

    // As in llmc_loss.
    llmc_reduction reduction;
    float denominator, label_smoothing, z_loss, softcap, temperature;
    int64_t shift, sequence_length;
    bool class_weights, own_ignore_index, token_scaling;
    double token_weights; // their deviation; they are signed, and the second is 0
    unsigned outputs;     // 0: the loss
    unsigned upstreams;   // random and signed, with 0 for the first row
    int64_t upstream_gap; // -1 broadcasts
    float loss_scale;     // a constant upstream of the loss
    bool saved;           // a call for the outputs, then one for the gradients
    int ranks;
    bool uneven;

    // As in llmc_linear_logits. The limit doubles until the device accepts it.
    llmc_head_mode mode;
    size_t limit;
    float filter_eps;
    double bias_deviation;
    bool no_dx, no_dweight, narrow_dx, narrow_dweight, accumulate, counted_rows_bound;
    bool fp8;                // through the back end's fp8_linear_cross_entropy
    int64_t calls;           // micro-batches of equal size that share one denominator
    double gpu_dx_tolerance; // where the exponent path promises more than the usual

    // As in llmc_stored_logits, where no_dx means no dlogits.
    bool in_place, soft_labels, probabilities;

    // The inputs.
    int64_t gap, offset; // between rows, and from an aligned address
    double ignored;      // the share of rows
    loss_ignoring ignoring;
    double logit_mean, logit_deviation, x_mean;
    double label_loss; // about what every `planted_every`th row loses
    int64_t planted_every;
    bool peaked;   // a few classes take nearly all of every row's probability
    bool infinite; // -inf in many stored logits or biases, the first thousand among them
    bool ties;     // stored logits are whole numbers
    int64_t bad_label;
    int64_t lead_rows, lead_classes; // ahead of those above, and of no effect on them
    int runs;                        // beyond the usual two
} loss_spec;

enum { LOSS_IGNORED = -1, LOSS_BAD_LABEL = -2, LOSS_SOFT_LABEL = -3 };
enum { OWN_IGNORE_INDEX = 0 };

typedef struct loss_case {
    const loss_spec *spec;
    int ranks;
    int64_t bounds[OP_MAX_RANKS + 1];
    int64_t *classes; // [rows]: each row's label, or one of the three above
    int64_t counted;
    op_tensor *labels, *class_weights, *token_weights, *upstreams[LOSS_UPSTREAMS];
    op_tensor *x, *weight, *bias; // x holds the logits where they are stored
    op_tensor *soft_labels;

    op_tensor *dweight, *dbias;
    op_tensor *dx[OP_MAX_RANKS]; // dlogits is dx[0]
    op_tensor *outputs[OP_MAX_RANKS][LOSS_OUTPUTS], *saved[OP_MAX_RANKS];
} loss_case;

typedef struct loss_reference {
    double *outputs[LOSS_UPSTREAMS]; // [rows]; the loss's rows sum to a reduced loss
    double *logits;                  // u, [rows, vocabulary]
    double *gradient;                // of z
    double *term_squares;            // what its squares would be if nothing in it cancelled
    double largest_logit;            // of |z| / temperature
    double share;                    // of a row in a reduced loss
} loss_reference;

void op_make_loss_tensors(op_suite *suite, loss_case *c);
loss_reference op_loss_reference(op_suite *suite, const loss_case *c);
void op_expect_loss(op_suite *suite, const loss_case *c);
op_text op_name_loss(const loss_spec *spec);
void op_add_loss(op_suite *suite, op_tier tier, llmc_dtype dtype, loss_spec spec);
void op_add_empty_losses(op_suite *suite, llmc_dtype dtype, bool linear);
// Cases that stored and linear logits share; `width` is 0 for the first.
void op_add_common_losses(op_suite *suite, int64_t width);
// Options of llmc_loss and inputs, drawn at random.
void op_draw_loss_options(op_dice *dice, loss_spec *spec);

#endif
