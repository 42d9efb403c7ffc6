// A step's time by operation. A profile stands between a device and its table of operations, and
// times each call on the device's own clock, with no wait inside a step.
#ifndef LLMC_PROFILE_PROFILE_H
#define LLMC_PROFILE_PROFILE_H

#include "llmc/cli/profile/cost.h"

typedef struct llmc_profile llmc_profile;

// It covers the models that are made on the device from now on.
llmc_status llmc_profile_attach(llmc_device *device, llmc_profile **profile, llmc_error *error);
// Call it after destroying those models, and before closing the device. Accepts NULL.
void llmc_profile_detach(llmc_profile *profile);

// Only calls between these two are timed. Both accept NULL. `seconds` is the step's on the host.
void llmc_profile_begin_step(llmc_profile *profile);
llmc_status llmc_profile_end_step(llmc_profile *profile, double seconds, llmc_error *error);

typedef struct llmc_profile_row {
    llmc_cost cost;
    double calls, seconds;
} llmc_profile_row;

enum { LLMC_MAX_PROFILE_ROWS = 64 };

// Sums over the steps. The first step warms the device up, and counts only while it is alone.
typedef struct llmc_profile_totals {
    int64_t steps;
    double seconds;
    int row_count;
    llmc_profile_row rows[LLMC_MAX_PROFILE_ROWS];
} llmc_profile_totals;

const llmc_profile_totals *llmc_profile_read(const llmc_profile *profile);

// The memory's rating where the device gives one; otherwise the speed of a large copy.
llmc_status llmc_memory_speed(llmc_device *device, double *bytes_per_second, bool *is_measured,
                              llmc_error *error);

#endif
