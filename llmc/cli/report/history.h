// What a run's logs say, read for a report. The run may still be writing them.
#ifndef LLMC_REPORT_HISTORY_H
#define LLMC_REPORT_HISTORY_H

#include "llmc/io/json.h"

typedef struct llmc_point {
    double step; // steps done
    double value;
} llmc_point;

// Each is a buffer of points whose steps rise. A value may be NaN.
typedef enum llmc_series {
    LLMC_SERIES_LOSS,
    LLMC_SERIES_LEARNING_RATE,
    LLMC_SERIES_GRADIENT_NORM,
    LLMC_SERIES_TOKENS,
    LLMC_SERIES_SECONDS,
    LLMC_SERIES_THROUGHPUT,
    LLMC_SERIES_SKIPPED, // a point for each skipped update
    LLMC_SERIES_VALIDATION,
    LLMC_SERIES_HELLASWAG,
    LLMC_SERIES_COUNT,
} llmc_series;

enum { LLMC_KEPT_SAMPLES = 16 };

typedef struct llmc_sample_text {
    int64_t step;
    llmc_buffer text;
} llmc_sample_text;

// Zeroed, it is empty.
typedef struct llmc_history {
    llmc_buffer series[LLMC_SERIES_COUNT];
    llmc_sample_text samples[LLMC_KEPT_SAMPLES]; // the latest, in a ring
    int64_t sample_count;                        // in the whole run
    llmc_json_document run;                      // run.json; its root is NULL if there is none
    int64_t unread_lines;
} llmc_history;

// `path` is a run folder, or one log file of either kind. A last line with no end is left out, and
// where a resumed run logged a step again, the later line counts. Free it after a failure too.
llmc_status llmc_history_read(llmc_history *history, const char *path, llmc_error *error);
void llmc_history_free(llmc_history *history);

typedef struct llmc_points {
    const llmc_point *at;
    int64_t count;
} llmc_points;

static inline llmc_points llmc_points_in(const llmc_buffer *buffer) {
    return (llmc_points){(const void *)buffer->bytes, (int64_t)(buffer->size / sizeof(llmc_point))};
}

static inline llmc_points llmc_points_of(const llmc_history *history, llmc_series series) {
    return llmc_points_in(&history->series[series]);
}

// Of the finite values among the last `most`, which it counts.
double llmc_sum_of(llmc_points points, int64_t most, double *count);

// With no points, step 0 and NaN.
llmc_point llmc_last_point(const llmc_history *history, llmc_series series);

#endif
