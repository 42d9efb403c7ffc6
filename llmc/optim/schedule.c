#include "llmc/optim/schedule.h"

#include <math.h>

static double share_done(int64_t step, int64_t first, int64_t end) {
    return (double)(step - first) / (double)(end - first);
}

// Falls from 1 at the end of the warm-up to 0 at the end of the run.
static double height(const llmc_schedule *schedule, int64_t step) {
    if (schedule->kind == LLMC_SCHEDULE_WSD) {
        int64_t decay_start = schedule->steps * 4 / 5;
        return step < decay_start ? 1 : 1 - sqrt(share_done(step, decay_start, schedule->steps));
    }
    double done = share_done(step, schedule->warmup, schedule->steps);
    if (schedule->kind == LLMC_SCHEDULE_TRAPEZOID) return fmin(1, (1 - done) / 0.7);
    return schedule->kind == LLMC_SCHEDULE_LINEAR ? 1 - done : (1 + cos(M_PI * done)) / 2;
}

float llmc_learning_rate(const llmc_schedule *schedule, int64_t step) {
    double peak = schedule->peak, lowest = peak * schedule->final_fraction;
    if (schedule->kind == LLMC_SCHEDULE_CONSTANT) return (float)peak;
    if (step < schedule->warmup) return (float)(peak * share_done(step + 1, 0, schedule->warmup));
    return (float)(lowest + (peak - lowest) * height(schedule, step));
}
