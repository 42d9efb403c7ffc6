// Learning-rate schedules. The first four have llm.c's formulas.
#ifndef LLMC_OPTIM_SCHEDULE_H
#define LLMC_OPTIM_SCHEDULE_H

#include <stdint.h>

typedef enum llmc_schedule_kind {
    LLMC_SCHEDULE_COSINE = 0,
    LLMC_SCHEDULE_LINEAR,
    LLMC_SCHEDULE_CONSTANT,  // no warm-up either
    LLMC_SCHEDULE_WSD,       // warm-up, stable, then a square-root decay over the last fifth
    LLMC_SCHEDULE_TRAPEZOID, // warm-up, level, then a straight fall over the last 70% after it
} llmc_schedule_kind;

typedef struct llmc_schedule {
    llmc_schedule_kind kind;
    double peak, final_fraction;
    int64_t warmup, steps;
} llmc_schedule;

// `step` counts from 0, and is below schedule->steps.
float llmc_learning_rate(const llmc_schedule *schedule, int64_t step);

#endif
