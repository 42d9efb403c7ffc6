// How far a step's loss or gradient norm lies from those of the steps before it.
#ifndef LLMC_OPTIM_OUTLIERS_H
#define LLMC_OPTIM_OUTLIERS_H

enum { LLMC_WINDOW_LENGTH = 128 };

// Zeroed, it is empty.
typedef struct llmc_window {
    double values[LLMC_WINDOW_LENGTH]; // oldest first
    int count;
} llmc_window;

// Adds a finite value, and gives its z-score in the window that now holds it. The score is 0 until
// the window has filled once, and when all its values are equal.
double llmc_window_add(llmc_window *window, double value);

#endif
