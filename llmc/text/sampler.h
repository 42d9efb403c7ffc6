// Choosing a token from logits.
#ifndef LLMC_TEXT_SAMPLER_H
#define LLMC_TEXT_SAMPLER_H

#include <stdint.h>

// Applied in this order, as transformers does.
typedef struct llmc_sampling {
    double temperature; // 0: always the first likeliest token
    int64_t top_k;      // keep this many of the likeliest; 0: all
    double top_p;       // nucleus sampling: keep the smallest set that sums to this; 1: all
    double min_p;       // keep those at least this share as likely as the likeliest; 0: all
} llmc_sampling;

typedef struct llmc_candidate {
    double weight;
    int32_t id;
} llmc_candidate;

// `uniform` is in [0, 1), and `candidates`, [vocabulary], is scratch. -1 if a logit is not finite.
int32_t llmc_sample(const llmc_sampling *sampling, const float *logits, int64_t vocabulary,
                    double uniform, llmc_candidate *candidates);

#endif
