// A step's time by operation. A profile stands between a device and its table of operations, and
// times each call on the device's own clock, with no wait inside a step.
#ifndef LLMC_PROFILE_PROFILE_H
#define LLMC_PROFILE_PROFILE_H

#include "llmc/backend.h"

// The least work that each operation of backend.h stands for: the FLOPs of its matrix products,
// and the bytes of reading each input and writing each output once.
typedef struct llmc_cost {
    char name[64]; // calls with one name share a row of the profile
    double flops, bytes;
    double fp8_share; // of the FLOPs, which run at twice the bf16 rate
} llmc_cost;

typedef enum llmc_direction { LLMC_FORWARD, LLMC_BACKWARD } llmc_direction;

llmc_cost llmc_cost_of_sum(const llmc_sum *op);
llmc_cost llmc_cost_of_convert(const llmc_convert *op);
llmc_cost llmc_cost_of_dequantize(const llmc_nf4 *op);
llmc_cost llmc_cost_of_adamw(const llmc_adamw *op);
llmc_cost llmc_cost_of_muon(const llmc_muon *op);
llmc_cost llmc_cost_of_embedding(const llmc_embedding *op, llmc_direction direction);
llmc_cost llmc_cost_of_norm(const llmc_norm *op, llmc_direction direction);
llmc_cost llmc_cost_of_linear_forward(const llmc_linear_forward *op);
llmc_cost llmc_cost_of_linear_backward(const llmc_linear_backward *op);
llmc_cost llmc_cost_of_fp8_cast(const llmc_fp8_cast *op);
llmc_cost llmc_cost_of_fp8_head(const llmc_linear_logits *logits, const llmc_loss *loss);
llmc_cost llmc_cost_of_fp8_linear(const llmc_fp8_linear *op, llmc_direction direction);
llmc_cost llmc_cost_of_rope(const llmc_rope *op, llmc_direction direction);
llmc_cost llmc_cost_of_attention(const llmc_attention *op, llmc_direction direction);
llmc_cost llmc_cost_of_head(const llmc_linear_logits *logits, const llmc_loss *loss);

typedef struct llmc_profile llmc_profile;

// It covers the models that are made on the device from now on.
llmc_status llmc_profile_attach(llmc_device *device, llmc_profile **profile, llmc_error *error);
// Call it after destroying those models, and before closing the device. Accepts NULL.
void llmc_profile_detach(llmc_profile *profile);

// Only calls between these two are timed. Both accept NULL. `seconds` is the step's on the host.
void llmc_profile_begin_step(llmc_profile *profile);
llmc_status llmc_profile_end_step(llmc_profile *profile, double seconds, llmc_error *error);

typedef struct llmc_profile_row {
    llmc_cost cost;
    double calls, seconds;
} llmc_profile_row;

enum { LLMC_MAX_PROFILE_ROWS = 64 };

// Sums over the steps. The first step warms the device up, and counts only while it is alone.
typedef struct llmc_profile_totals {
    int64_t steps;
    double seconds;
    int row_count;
    llmc_profile_row rows[LLMC_MAX_PROFILE_ROWS];
} llmc_profile_totals;

const llmc_profile_totals *llmc_profile_read(const llmc_profile *profile);

// The memory's rating where the device gives one; otherwise the speed of a large copy.
llmc_status llmc_memory_speed(llmc_device *device, double *bytes_per_second, bool *is_measured,
                              llmc_error *error);

#endif
