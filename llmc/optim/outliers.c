#include "llmc/optim/outliers.h"

#include <math.h>
#include <string.h>

double llmc_window_add(llmc_window *window, double value) {
    double *values = window->values;
    if (window->count < LLMC_WINDOW_LENGTH) {
        values[window->count++] = value;
        return 0;
    }
    memmove(values, values + 1, (LLMC_WINDOW_LENGTH - 1) * sizeof *values);
    values[LLMC_WINDOW_LENGTH - 1] = value;

    // Measured from the new value, so that equal values give exact zeros.
    double mean = 0, variance = 0;
    for (int i = 0; i < LLMC_WINDOW_LENGTH; i++) mean += (values[i] - value) / LLMC_WINDOW_LENGTH;
    for (int i = 0; i < LLMC_WINDOW_LENGTH; i++) {
        double distance = values[i] - value - mean;
        variance += distance * distance / LLMC_WINDOW_LENGTH;
    }
    return variance > 0 ? -mean / sqrt(variance) : 0;
}
