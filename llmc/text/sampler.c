#include "llmc/text/sampler.h"

#include <math.h>
#include <stdbool.h>

static bool is_likelier(llmc_candidate a, llmc_candidate b) {
    return a.weight > b.weight || (a.weight == b.weight && a.id < b.id);
}

// In a heap with the likeliest first, moves the candidate at `at` down to its place.
static void sink(llmc_candidate *heap, int64_t count, int64_t at) {
    llmc_candidate moved = heap[at];
    for (int64_t child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count && is_likelier(heap[child + 1], heap[child])) child++;
        if (!is_likelier(heap[child], moved)) break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
}

// Moves the likeliest candidates to the array's end, until there are `most` of them or their
// weights reach `mass`, and gives their number. A heap spares sorting the whole vocabulary.
static int64_t take_likeliest(llmc_candidate *candidates, int64_t count, int64_t most,
                              double mass) {
    for (int64_t at = count / 2; at-- > 0;) sink(candidates, count, at);
    int64_t left = count;
    do {
        llmc_candidate best = candidates[0];
        candidates[0] = candidates[--left];
        sink(candidates, left, 0);
        candidates[left] = best;
        mass -= best.weight;
    } while (count - left < most && mass > 0);
    return count - left;
}

static double total_weight(const llmc_candidate *candidates, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < count; i++) total += candidates[i].weight;
    return total;
}

int32_t llmc_sample(const llmc_sampling *sampling, const float *logits, int64_t vocabulary,
                    double uniform, llmc_candidate *candidates) {
    int32_t best = 0;
    for (int32_t id = 0; id < vocabulary; id++) {
        if (!isfinite(logits[id])) return -1;
        if (logits[id] > logits[best]) best = id;
    }
    if (sampling->temperature == 0) return best;
    for (int32_t id = 0; id < vocabulary; id++) {
        double below_best = (double)logits[id] - logits[best];
        candidates[id] = (llmc_candidate){exp(below_best / sampling->temperature), id};
    }

    // Those still in the draw are the last `kept`.
    llmc_candidate *end = candidates + vocabulary;
    int64_t kept = vocabulary;
    if (sampling->top_k > 0 && sampling->top_k < kept) {
        kept = take_likeliest(end - kept, kept, sampling->top_k, INFINITY);
    }
    if (sampling->top_p < 1) {
        double mass = sampling->top_p * total_weight(end - kept, kept);
        kept = take_likeliest(end - kept, kept, kept, mass);
    }
    double rest = uniform * total_weight(end - kept, kept);
    for (const llmc_candidate *candidate = end - kept; candidate < end; candidate++) {
        rest -= candidate->weight;
        if (rest < 0) return candidate->id;
    }
    return best;
}
