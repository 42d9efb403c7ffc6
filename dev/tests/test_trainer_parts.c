// The trainer's arithmetic: schedules, outlier windows and sampling.
#include <math.h>

#include "dev/tests/check.h"
#include "llmc/base/common.h"
#include "llmc/cli/compute.h"
#include "llmc/optim/outliers.h"
#include "llmc/optim/schedule.h"
#include "llmc/text/sampler.h"

static bool schedules_follow_llm_c(void) {
    // A peak of 2, a floor of 0.2, 10 steps of warm-up and 110 in all.
    static const struct {
        llmc_schedule_kind kind;
        int step;
        double rate;
    } CASES[] = {{LLMC_SCHEDULE_COSINE, 0, 0.2},    {LLMC_SCHEDULE_COSINE, 9, 2},
                 {LLMC_SCHEDULE_COSINE, 10, 2},     {LLMC_SCHEDULE_COSINE, 35, 1.736396},
                 {LLMC_SCHEDULE_COSINE, 60, 1.1},   {LLMC_SCHEDULE_LINEAR, 4, 1},
                 {LLMC_SCHEDULE_LINEAR, 35, 1.55},  {LLMC_SCHEDULE_LINEAR, 109, 0.218},
                 {LLMC_SCHEDULE_CONSTANT, 0, 2},    {LLMC_SCHEDULE_CONSTANT, 109, 2},
                 {LLMC_SCHEDULE_WSD, 0, 0.2},       {LLMC_SCHEDULE_WSD, 88, 2},
                 {LLMC_SCHEDULE_WSD, 89, 1.616239}, {LLMC_SCHEDULE_WSD, 99, 0.727208}};
    for (size_t i = 0; i < LLMC_COUNT(CASES); i++) {
        llmc_schedule schedule = {CASES[i].kind, 2, 0.1, 10, 110};
        CHECK(fabs(llmc_learning_rate(&schedule, CASES[i].step) - CASES[i].rate) < 1e-6);
    }
    return true;
}

static bool short_schedules_stay_in_range(void) {
    for (int kind = 0; kind <= LLMC_SCHEDULE_WSD; kind++) {
        for (int steps = 1; steps < 7; steps++) {
            for (int warmup = 0; warmup < 9; warmup++) {
                llmc_schedule schedule = {(llmc_schedule_kind)kind, 1, 0, warmup, steps};
                float last = llmc_learning_rate(&schedule, steps - 1);
                CHECK(last > 0 && last <= 1);
            }
        }
    }
    return true;
}

static bool scores_are_over_the_last_128_values(void) {
    llmc_window window = {0};
    for (int i = 0; i < 128; i++) CHECK(llmc_window_add(&window, 1000 * i) == 0);
    for (int i = 0; i < 127; i++) CHECK(llmc_window_add(&window, 0.1) < 0);
    CHECK(llmc_window_add(&window, 0.1) == 0);
    CHECK(fabs(llmc_window_add(&window, 5) - sqrt(127)) < 1e-9);
    return true;
}

static bool peaks_go_by_the_device_name(void) {
    CHECK(llmc_peak_tflops("NVIDIA H100 80GB HBM3") == 989);
    CHECK(llmc_peak_tflops("NVIDIA H200") == 989);
    CHECK(llmc_peak_tflops("NVIDIA H100 PCIe") == 756);
    CHECK(llmc_peak_tflops("NVIDIA A100-SXM4-80GB") == 312);
    CHECK(llmc_peak_tflops("NVIDIA RTX A4000") == 76.7); // not an A40
    CHECK(llmc_peak_tflops("NVIDIA RTX A1000") == 0);    // not an A100
    CHECK(llmc_peak_tflops("NVIDIA Z9") == 0);
    return true;
}

enum { CLASSES = 5, DRAWS = 10000 };

// Evenly spaced uniforms give each token its exact share, to within one draw.
static bool draws_are(llmc_sampling sampling, const double *weights) {
    static const double PROBABILITIES[CLASSES] = {0.1, 0.4, 0.05, 0.3, 0.15};
    float logits[CLASSES];
    double total = 0;
    for (int id = 0; id < CLASSES; id++) {
        logits[id] = (float)(log(PROBABILITIES[id]) + 100);
        total += weights[id];
    }
    int counts[CLASSES] = {0};
    llmc_candidate scratch[CLASSES];
    for (int i = 0; i < DRAWS; i++) {
        counts[llmc_sample(&sampling, logits, CLASSES, (double)i / DRAWS, scratch)]++;
    }
    for (int id = 0; id < CLASSES; id++) {
        CHECK(fabs(counts[id] - DRAWS * weights[id] / total) <= (weights[id] > 0 ? 1.1 : 0));
    }
    return true;
}

static bool sampling_has_the_right_distribution(void) {
    CHECK(draws_are((llmc_sampling){1, 0, 1, 0}, (double[]){10, 40, 5, 30, 15}));
    CHECK(draws_are((llmc_sampling){1, 99, 1, 0}, (double[]){10, 40, 5, 30, 15}));
    CHECK(draws_are((llmc_sampling){0.5, 0, 1, 0}, (double[]){100, 1600, 25, 900, 225}));
    CHECK(draws_are((llmc_sampling){0, 0, 1, 0}, (double[]){0, 1, 0, 0, 0}));
    CHECK(draws_are((llmc_sampling){1e-300, 0, 1, 0}, (double[]){0, 1, 0, 0, 0}));
    CHECK(draws_are((llmc_sampling){1, 3, 1, 0}, (double[]){0, 40, 0, 30, 15}));
    CHECK(draws_are((llmc_sampling){1, 0, 0.8, 0}, (double[]){0, 40, 0, 30, 15}));
    CHECK(draws_are((llmc_sampling){1, 3, 0.8, 0}, (double[]){0, 40, 0, 30, 0}));
    CHECK(draws_are((llmc_sampling){1, 0, 1, 0.3}, (double[]){0, 40, 0, 30, 15}));
    CHECK(draws_are((llmc_sampling){0.5, 0, 1, 0.3}, (double[]){0, 1600, 0, 900, 0}));
    CHECK(draws_are((llmc_sampling){1, 0, 0.999, 0}, (double[]){10, 40, 5, 30, 15}));
    return true;
}

// Logits that fall by steps, in threes of equal ones, from nearly flat to steep.
static bool the_nucleus_is_the_smallest_set_that_holds_top_p(void) {
    enum { COUNT = 600, STRIDE = 7 };
    float logits[COUNT];
    llmc_candidate scratch[COUNT];
    for (int steepness = 0; steepness < 5; steepness++) {
        double total = 0, inside = 0;
        for (int rank = 0; rank < COUNT; rank++) {
            int three = rank / 3;
            logits[rank * STRIDE % COUNT] = (float)(-three * pow(10, steepness - 4));
            total += exp((double)logits[rank * STRIDE % COUNT]);
        }
        int size = 0, drawn = 0;
        while (inside < 0.7 * total) inside += exp((double)logits[size++ * STRIDE % COUNT]);
        bool was_drawn[COUNT] = {0};
        for (int i = 0; i < 2 * COUNT; i++) {
            int32_t id = llmc_sample(&(llmc_sampling){1, 0, 0.7, 0}, logits, COUNT,
                                     (i + 0.5) / (2 * COUNT), scratch);
            CHECK(logits[id] >= logits[(size - 1) * STRIDE % COUNT]);
            drawn += !was_drawn[id];
            was_drawn[id] = true;
        }
        CHECK(drawn == size);
    }
    return true;
}

// Logits that are all different, in an order that makes the candidates be pruned many times.
static bool top_k_keeps_the_likeliest_of_many(void) {
    enum { COUNT = 600, K = 5 };
    float logits[COUNT];
    llmc_candidate scratch[COUNT];
    for (int stride = 1; stride <= 7; stride += 6) {
        for (int rank = 0; rank < COUNT; rank++)
            logits[rank * stride % COUNT] = 1e-4f * (float)rank;
        for (int i = 0; i < K; i++) {
            int32_t id =
                llmc_sample(&(llmc_sampling){1, K, 1, 0}, logits, COUNT, (i + 0.5) / K, scratch);
            CHECK(id == (COUNT - K + i) * stride % COUNT);
        }
    }
    return true;
}

static bool sampling_refuses_logits_that_are_not_finite(void) {
    llmc_candidate scratch[2];
    CHECK(llmc_sample(&(llmc_sampling){1, 0, 1, 0}, (float[]){0, NAN}, 2, 0.5, scratch) == -1);
    CHECK(llmc_sample(&(llmc_sampling){0, 0, 1, 0}, (float[]){INFINITY, 0}, 2, 0.5, scratch) == -1);
    return true;
}

int main(void) {
    int failed = RUN(schedules_follow_llm_c) + RUN(short_schedules_stay_in_range) +
                 RUN(scores_are_over_the_last_128_values) + RUN(peaks_go_by_the_device_name) +
                 RUN(sampling_has_the_right_distribution) +
                 RUN(the_nucleus_is_the_smallest_set_that_holds_top_p) +
                 RUN(top_k_keeps_the_likeliest_of_many) +
                 RUN(sampling_refuses_logits_that_are_not_finite);
    return failed != 0;
}
