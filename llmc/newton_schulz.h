// Muon's Newton-Schulz iteration as a list of matrix products, for every back end.
//
// X is [n, m] with n <= m, and has a Frobenius norm of 1. Each of five steps takes R = X X^T and
// P = a I + b R + c R^2, and makes X = P X. That keeps the singular vectors, and moves the singular
// values toward 1.
//
// Only two of those products have the long side m, and Gram Newton-Schulz (Dao-AILab) puts them
// off: the next step's R is P R P, and Q, the product of the P's, is applied to X once. All the [n,
// n] matrices are polynomials in R, so their products are symmetric, and one triangle is enough.
#ifndef LLMC_NEWTON_SCHULZ_H
#define LLMC_NEWTON_SCHULZ_H

#include "llmc/backend.h"
#include "llmc/base/dtype.h"

// torch.optim.Muon's.
#define LLMC_MUON_A 3.4445f
#define LLMC_MUON_B (-4.7750f)
#define LLMC_MUON_C 2.0315f
#define LLMC_MUON_LEAST_NORM 1e-7f

enum {
    LLMC_MUON_STEPS = 5,
    // Rounding errors in R grow twelvefold in a step, so it is made anew from X after this many.
    // In fp16, 3 + 2 steps are as near the exact result as 5 plain ones in bf16; 2 + 3 are not.
    LLMC_GRAM_STEPS = 3,
    LLMC_LEAST_GRAM_ROWS = 256, // in fp16; among fewer, the errors do not average out
    LLMC_MUON_TILE = 64,        // the norm is summed over square tiles of this side
};

// For each matrix of the batch, out = a * b; in the polynomial, which alone has a beta other than
// 0, out = alpha * a * b + beta * a + gamma * I.
typedef struct llmc_muon_product {
    // Symmetric: a and b are [n, m], out is [n, n], and b is taken transposed.
    // Otherwise: a is [n, n], and b and out are [n, m].
    bool symmetric;
    int64_t m;
    const void *a, *b;
    void *out;
    float alpha, beta, gamma;
} llmc_muon_product;

// In each buffer, the batch's matrices lie end to end.
typedef struct llmc_newton_schulz {
    llmc_dtype dtype;
    int64_t batch, n, m;
    void *first, *last; // X before and after
    float *squares;     // [batch, tiles]
    int product_count;
    llmc_muon_product products[4 * LLMC_MUON_STEPS];
    size_t bytes; // of the workspace
} llmc_newton_schulz;

static inline int64_t llmc_muon_tiles(int64_t n, int64_t m) {
    return llmc_ceil_div(n, LLMC_MUON_TILE) * llmc_ceil_div(m, LLMC_MUON_TILE);
}

static inline void llmc_add_product(llmc_newton_schulz *plan, bool symmetric, int64_t m,
                                    const void *a, const void *b, void *out) {
    llmc_muon_product product = {symmetric, m, a, b, out, 1, 0, 0};
    plan->products[plan->product_count++] = product;
}

static inline void llmc_add_polynomial(llmc_newton_schulz *plan, const void *r, void *p) {
    llmc_muon_product product = {true, plan->n, r, r, p, LLMC_MUON_C, LLMC_MUON_B, LLMC_MUON_A};
    plan->products[plan->product_count++] = product;
}

// For weights of `dtype`. Beside bf16 weights the products are in fp16, since Gram steps need its
// three more bits, and no value here is large. With a NULL workspace, it only measures.
static inline llmc_newton_schulz llmc_plan_newton_schulz(llmc_dtype dtype, int64_t batch, int64_t n,
                                                         int64_t m, void *workspace) {
    llmc_newton_schulz plan;
    plan.dtype = dtype == LLMC_F32 ? LLMC_F32 : LLMC_F16;
    plan.batch = batch, plan.n = n, plan.m = m, plan.product_count = 0;
    // A Gram step trades two long products for three short ones.
    bool is_precise = dtype == LLMC_F32 || n >= LLMC_LEAST_GRAM_ROWS;
    int stretch = is_precise && 2 * m > 3 * n ? LLMC_GRAM_STEPS : 1;

    llmc_carver carver = {(char *)workspace, 0};
    size_t element = llmc_dtype_bytes(plan.dtype);
    int64_t square = batch * n * n, gram_square = stretch > 1 ? square : 0;
    void *x = llmc_carve(&carver, batch * n * m, element);
    void *next_x = llmc_carve(&carver, batch * n * m, element);
    void *r = llmc_carve(&carver, square, element), *q = llmc_carve(&carver, square, element);
    void *p = llmc_carve(&carver, gram_square, element);
    void *spare = llmc_carve(&carver, gram_square, element);
    plan.squares = (float *)llmc_carve(&carver, batch * llmc_muon_tiles(n, m), sizeof(float));
    plan.bytes = carver.used;

    plan.first = x;
    for (int step = 0; step < LLMC_MUON_STEPS; step += stretch) {
        llmc_add_product(&plan, true, m, x, x, r);
        llmc_add_polynomial(&plan, r, q);
        for (int i = 1; i < stretch && step + i < LLMC_MUON_STEPS; i++) {
            const void *last_p = i == 1 ? q : p;
            llmc_add_product(&plan, true, n, r, last_p, spare);
            llmc_add_product(&plan, true, n, last_p, spare, r);
            llmc_add_polynomial(&plan, r, p);
            llmc_add_product(&plan, true, n, q, p, spare);
            void *old_q = q;
            q = spare, spare = old_q;
        }
        llmc_add_product(&plan, false, m, q, x, next_x);
        void *old_x = x;
        x = next_x, next_x = old_x;
    }
    plan.last = x;
    return plan;
}

#endif
