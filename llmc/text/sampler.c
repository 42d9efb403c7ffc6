#include "llmc/text/sampler.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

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

// Leaves the k largest logits, as weights, before `end`. Most logits cost one comparison: those
// that pass it are pruned to k now and then, which raises the bar for the rest.
static void take_top_k(const float *logits, int64_t vocabulary, int64_t k, llmc_candidate *end) {
    int64_t count = 0;
    double bar = -INFINITY;
    for (int32_t id = 0; id < vocabulary; id++) {
        if (logits[id] <= bar) continue;
        count++;
        end[-count] = (llmc_candidate){logits[id], id};
        if (count < 4 * k) continue;
        count = take_likeliest(end - count, count, k, INFINITY);
        bar = end[-count].weight;
    }
    take_likeliest(end - count, count, k, INFINITY);
}

static double total_weight(const llmc_candidate *candidates, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < count; i++) total += candidates[i].weight;
    return total;
}

// Buckets of weights in (0, 1], from the largest down: 128 for each halving, by the double's bits.
enum { BUCKETS = 4096 };

static uint64_t bucket_of(double weight) {
    const uint64_t ONE = 0x3ff0000000000000;
    uint64_t bits;
    memcpy(&bits, &weight, sizeof bits);
    uint64_t bucket = (ONE - bits) >> 45;
    return bucket < BUCKETS ? bucket : BUCKETS - 1;
}

// Moves the candidates of the first `buckets` buckets to the array's end, and gives their number.
static int64_t take_buckets(llmc_candidate *candidates, int64_t count, uint64_t buckets) {
    int64_t left = count;
    for (int64_t at = count; at-- > 0;) { // with no branch to mispredict
        llmc_candidate candidate = candidates[at];
        candidates[at] = candidates[left - 1];
        candidates[left - 1] = candidate;
        left -= bucket_of(candidate.weight) < buckets;
    }
    return count - left;
}

// Nucleus sampling keeps the smallest set whose probabilities sum to top_p. That can be most of the
// vocabulary, so a histogram finds the bucket in which it ends, and only that one is put in order.
// Moves the set to the array's end, and gives its size.
static int64_t take_nucleus(llmc_candidate *candidates, int64_t count, double top_p) {
    double masses[BUCKETS] = {0}, total = 0;
    for (int64_t i = 0; i < count; i++) {
        masses[bucket_of(candidates[i].weight)] += candidates[i].weight;
        total += candidates[i].weight;
    }
    double missing = top_p * total;
    uint64_t last = 0;
    while (last + 1 < BUCKETS && masses[last] < missing) missing -= masses[last++];
    int64_t possible = take_buckets(candidates, count, last + 1);
    llmc_candidate *doubtful = candidates + count - possible;
    int64_t certain = take_buckets(doubtful, possible, last), in_last = possible - certain;
    return certain + (in_last > 0 ? take_likeliest(doubtful, in_last, in_last, missing) : 0);
}

int32_t llmc_sample(const llmc_sampling *sampling, const float *logits, int64_t vocabulary,
                    double uniform, llmc_candidate *candidates) {
    int32_t best = 0;
    float max_logit = -INFINITY;
    for (int32_t id = 0; id < vocabulary; id++) {
        if (!isfinite(logits[id])) return -1;
        if (logits[id] <= max_logit) continue;
        best = id;
        max_logit = logits[id];
    }
    if (sampling->temperature == 0) return best;

    // Those still in the draw are the last `kept`.
    llmc_candidate *end = candidates + vocabulary;
    int64_t kept = vocabulary;
    if (sampling->top_k > 0 && sampling->top_k < kept) {
        kept = sampling->top_k;
        take_top_k(logits, vocabulary, kept, end);
    } else {
        for (int32_t id = 0; id < vocabulary; id++) {
            candidates[id] = (llmc_candidate){logits[id], id};
        }
    }
    for (llmc_candidate *candidate = end - kept; candidate < end; candidate++) {
        candidate->weight = exp((candidate->weight - max_logit) / sampling->temperature);
    }
    if (sampling->top_p < 1) kept = take_nucleus(end - kept, kept, sampling->top_p);
    for (llmc_candidate *candidate = end - kept; candidate < end; candidate++) {
        if (candidate->weight < sampling->min_p) candidate->weight = 0; // the likeliest weighs 1
    }
    double rest = uniform * total_weight(end - kept, kept);
    for (const llmc_candidate *candidate = end - kept; candidate < end; candidate++) {
        rest -= candidate->weight;
        if (rest < 0) return candidate->id;
    }
    return best;
}
