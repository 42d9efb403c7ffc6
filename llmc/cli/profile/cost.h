// The least work that each operation of backend.h stands for: the FLOPs of its matrix products,
// and the bytes of reading each input and writing each output once.
#ifndef LLMC_PROFILE_COST_H
#define LLMC_PROFILE_COST_H

#include "llmc/backend.h"

typedef struct llmc_cost {
    char name[64]; // calls with one name share a row of the profile
    double flops, bytes;
    bool fp8; // the FLOPs run at twice the bf16 rate
} llmc_cost;

typedef enum llmc_direction { LLMC_FORWARD, LLMC_BACKWARD } llmc_direction;

llmc_cost llmc_cost_of_sum(const llmc_sum *op);
llmc_cost llmc_cost_of_convert(const llmc_convert *op);
llmc_cost llmc_cost_of_adamw(const llmc_adamw *op);
llmc_cost llmc_cost_of_embedding(const llmc_embedding *op, llmc_direction direction);
llmc_cost llmc_cost_of_norm(const llmc_norm *op, llmc_direction direction);
llmc_cost llmc_cost_of_linear_forward(const llmc_linear_forward *op);
llmc_cost llmc_cost_of_linear_backward(const llmc_linear_backward *op);
llmc_cost llmc_cost_of_fp8_linear(const llmc_fp8_linear *op, llmc_direction direction);
llmc_cost llmc_cost_of_rope(const llmc_rope *op, llmc_direction direction);
llmc_cost llmc_cost_of_attention(const llmc_attention *op, llmc_direction direction);
llmc_cost llmc_cost_of_head(const llmc_linear_logits *logits, const llmc_loss *loss);

#endif
