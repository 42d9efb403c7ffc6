// A curve over the steps, as SVG with HTML labels, so that it stretches and its text does not.
#ifndef LLMC_REPORT_CHART_H
#define LLMC_REPORT_CHART_H

#include "llmc/cli/report/format.h"
#include "llmc/cli/report/history.h"

typedef struct llmc_chart {
    const char *id, *title;
    // Either may be empty. A long curve is drawn as means, over a band from the least value to the
    // greatest, so its size on the page does not grow with the run.
    llmc_points curve, marked;
    const char *curve_name, *marked_name; // both, for a legend, or neither
    double last_step;
    bool from_zero;
    bool settles; // the start of a long run may lie above the scale, which then shows the rest
} llmc_chart;

// Adds nothing if no value is finite.
void llmc_write_chart(llmc_buffer *page, const llmc_chart *chart);

// One kind of loss, from several runs. Each curve is a buffer of points, whose `step` is in `unit`.
void llmc_write_overlay(llmc_buffer *page, const char *kind, const char *unit,
                        const llmc_buffer *curves, int count);
// The style that gives an element a run's colour.
llmc_figure llmc_color_style(int run);

#endif
