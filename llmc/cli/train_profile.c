// The table that --profile prints: each operation's time in a step, beside its floor.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "llmc/base/error.h"
#include "llmc/cli/train_job.h"

typedef struct limits {
    double flops, bytes; // in a second
    bool flops_are_measured, bytes_are_measured;
} limits;

typedef struct line {
    const llmc_profile_row *row;
    double floor; // seconds
    bool by_flops;
} line;

// Where the peak is not known, the fastest operation stands for it.
static void find_peak(const llmc_train_job *job, const llmc_profile_totals *totals, limits *most) {
    most->flops = llmc_job_peak_tflops(job) * 1e12;
    bool is_gpu = job->budget.device.kind == LLMC_DEVICE_CUDA;
    if (is_gpu && job->budget.options.precision == LLMC_PRECISION_FP32) most->flops /= 2; // TF32's
    most->flops_are_measured = most->flops == 0;
    for (int i = 0; most->flops_are_measured && i < totals->row_count; i++) {
        const llmc_profile_row *row = &totals->rows[i];
        most->flops =
            fmax(most->flops, row->cost.flops * (1 - row->cost.fp8_share / 2) / row->seconds);
    }
}

static line line_of(const llmc_profile_row *row, const limits *most) {
    double computing = row->cost.flops * (1 - row->cost.fp8_share / 2) / most->flops;
    double moving = row->cost.bytes / most->bytes;
    return (line){row, fmax(computing, moving), computing > moving};
}

static int by_gap(const void *a, const void *b) {
    const line *first = a, *second = b;
    double excess = (first->row->seconds - first->floor) - (second->row->seconds - second->floor);
    return (excess < 0) - (excess > 0);
}

static void print_times(const llmc_profile_totals *totals, double seconds, double floor) {
    double to_ms = 1e3 / (double)totals->steps;
    printf(" %10.3f %5.1f%% %10.3f %10.3f", seconds * to_ms, 100 * seconds / totals->seconds,
           floor * to_ms, (seconds - floor) * to_ms);
}

static void print_table(const llmc_profile_totals *totals, const line *lines) {
    printf("%-42s %6s %10s %6s %10s %10s  %s\n", "operation", "calls", "ms", "share", "floor",
           "gap", "reached");
    double seconds = 0, floor = 0;
    for (const line *at = lines; at < lines + totals->row_count; at++) {
        const llmc_profile_row *row = at->row;
        printf("%-42s %6.0f", row->cost.name, row->calls / (double)totals->steps);
        print_times(totals, row->seconds, at->floor);
        printf("  %.4g %s\n",
               (at->by_flops ? row->cost.flops / 1e12 : row->cost.bytes / 1e9) / row->seconds,
               at->by_flops ? "TFLOPS" : "GB/s");
        seconds += row->seconds;
        floor += at->floor;
    }
    printf("%-49s", "between operations");
    print_times(totals, totals->seconds - seconds, 0);
    printf("\n%-49s", "whole step");
    print_times(totals, totals->seconds, floor);
    putchar('\n');
}

llmc_status llmc_job_print_profile(const llmc_train_job *job, llmc_error *error) {
    const llmc_profile_totals *totals = llmc_profile_read(job->profile);
    if (totals->steps == 0) return LLMC_OK;
    limits most;
    find_peak(job, totals, &most);
    LLMC_TRY(llmc_memory_speed(job->inputs.device, &most.bytes, &most.bytes_are_measured, error));
    line lines[LLMC_MAX_PROFILE_ROWS];
    for (int i = 0; i < totals->row_count; i++) lines[i] = line_of(&totals->rows[i], &most);
    qsort(lines, (size_t)totals->row_count, sizeof *lines, by_gap);
    printf("profile: the mean of %" PRId64
           " step%s; floors at %.4g TFLOPS (%s) and %.4g GB/s (%s)\n",
           totals->steps, totals->steps == 1 ? "" : "s", most.flops / 1e12,
           most.flops_are_measured ? "the fastest operation" : "peak", most.bytes / 1e9,
           most.bytes_are_measured ? "a timed copy" : "rated");
    print_table(totals, lines);
    return LLMC_OK;
}
