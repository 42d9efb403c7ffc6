#include "llmc/cli/report/chart.h"

#include <math.h>
#include <stdio.h>

#include "llmc/base/common.h"

enum { MAX_BUCKETS = 400, MAX_DOTS = 30, READOUTS = 50, LONG_RUN = 2000, SIDE = 1000 };
enum { OVERLAID_BUCKETS = 100 };

#define SETTLING_SHARE 0.02
#define OVERLAID_SETTLING_SHARE 0.1 // runs differ by far less than they fall at first
#define LOGARITHMIC_RATIO 40
#define ROUNDING 1e-4 // a value this far past the end of a scale is on it

// ---- Thinning

typedef struct bucket {
    double step, mean, least, most;
} bucket;

typedef struct trace {
    bucket at[MAX_BUCKETS];
    int count;
    int64_t width; // points in a bucket
} trace;

// Buckets with no finite value are left out.
static void thin(llmc_points points, int buckets, trace *thinned) {
    thinned->count = 0;
    thinned->width = llmc_ceil_div(points.count, buckets);
    for (int64_t first = 0; first < points.count; first += thinned->width) {
        double steps = 0, values = 0, count = 0, least = INFINITY, most = -INFINITY;
        for (int64_t i = first; i < llmc_min(first + thinned->width, points.count); i++) {
            llmc_point point = points.at[i];
            if (isnan(point.value)) continue;
            steps += point.step, values += point.value, count++;
            least = fmin(least, point.value), most = fmax(most, point.value);
        }
        if (count == 0) continue;
        thinned->at[thinned->count++] = (bucket){steps / count, values / count, least, most};
    }
}

// ---- Scales

// A logarithmic scale's figures are exponents of ten.
typedef struct scale {
    double low, high, tick;
    bool logarithmic;
} scale;

// The least of 1, 2 or 5 times a power of ten that is no less than `wanted`.
static double round_tick(double wanted) {
    double power = pow(10, floor(log10(wanted))), ratio = wanted / power;
    return power * (ratio <= 1 ? 1 : ratio <= 2 ? 2 : ratio <= 5 ? 5 : 10);
}

static void widen(scale *range, const trace *thinned, double from_step) {
    for (const bucket *at = thinned->at; at < thinned->at + thinned->count; at++) {
        range->low = fmin(range->low, at->least);
        if (at->step >= from_step) range->high = fmax(range->high, at->most);
    }
}

static scale with_ticks(scale y) {
    if (y.low > 0 && y.high > LOGARITHMIC_RATIO * y.low) {
        y = (scale){log10(y.low), log10(y.high), 0, true};
        y.tick = ceil((y.high - y.low) / 5);
    } else {
        double span = fmax(y.high - y.low, 1e-2 * fabs(y.high));
        y.tick = round_tick(span > 1e-40 ? span / 5 : 1);
    }
    y.low = floor(y.low / y.tick) * y.tick;
    y.high = fmax(ceil(y.high / y.tick - ROUNDING) * y.tick, y.low + y.tick);
    return y;
}

static scale value_scale(const llmc_chart *chart, const trace *curve, const trace *marked) {
    bool hides_start = chart->settles && chart->curve.count >= LONG_RUN;
    double from_step = hides_start ? SETTLING_SHARE * chart->last_step : 0;
    scale y = {INFINITY, -INFINITY, 0, false};
    widen(&y, curve, from_step);
    widen(&y, marked, from_step);
    if (y.high < y.low) y.high = y.low;
    if (chart->from_zero) y.low = fmin(y.low, 0);
    return with_ticks(y);
}

// From 0 at the scale's low end to 1 at its high end.
static double place(const scale *axis, double value) {
    double figure = axis->logarithmic ? log10(value) : value;
    return fmin((figure - axis->low) / (axis->high - axis->low), 100);
}

// ---- Drawing

typedef struct plot {
    llmc_buffer *page;
    scale x, y;
} plot;

static void draw_axes(const plot *p) {
    for (int i = 0, ticks = (int)lround((p->y.high - p->y.low) / p->y.tick); i <= ticks; i++) {
        double figure = (round(p->y.low / p->y.tick) + i) * p->y.tick;
        llmc_buffer_printf(p->page, "<div class=\"y\" style=\"bottom:%.2f%%\"><i>%s</i></div>",
                           100.0 * i / ticks,
                           llmc_brief(p->y.logarithmic ? pow(10, figure) : figure, 5).text);
    }
    for (int i = 0; i * p->x.tick <= p->x.high; i++) {
        llmc_buffer_printf(p->page, "<i class=\"x\" style=\"left:%.2f%%\">%s</i>",
                           100 * place(&p->x, i * p->x.tick), llmc_brief(i * p->x.tick, 5).text);
    }
}

static void add_vertex(const plot *p, char command, double step, double value) {
    llmc_buffer_printf(p->page, "%c%.1f %.1f", command, SIDE * place(&p->x, step),
                       SIDE * (1 - place(&p->y, value)));
}

static void draw_trace(const plot *p, const trace *thinned, const char *kind) {
    const bucket *first = thinned->at, *end = first + thinned->count;
    if (first == end) return;
    if (thinned->width > 1) {
        llmc_buffer_printf(p->page, "<path class=\"%s band\" d=\"", kind);
        for (const bucket *at = first; at < end; at++) {
            add_vertex(p, at == first ? 'M' : 'L', at->step, at->most);
        }
        for (const bucket *at = end; at-- > first;) add_vertex(p, 'L', at->step, at->least);
        llmc_buffer_printf(p->page, "Z\"/>");
    }
    llmc_buffer_printf(p->page, "<path class=\"%s line\" d=\"", kind);
    for (const bucket *at = first; at < end; at++) {
        add_vertex(p, at == first ? 'M' : 'L', at->step, at->mean);
    }
    llmc_buffer_printf(p->page, "\"/>");
}

static void draw_dots(const plot *p, const trace *thinned, const char *kind) {
    for (const bucket *at = thinned->at; at < thinned->at + thinned->count; at++) {
        if (place(&p->y, at->mean) > 1 + ROUNDING) continue;
        llmc_buffer_printf(p->page, "<b class=\"%s dot\" style=\"left:%.2f%%;bottom:%.2f%%\"></b>",
                           kind, 100 * place(&p->x, at->step), 100 * place(&p->y, at->mean));
    }
}

// Columns that each show one bucket's figures under the pointer.
static void add_readouts(const plot *p, const trace *thinned) {
    int every = (int)llmc_ceil_div(thinned->count, READOUTS);
    for (int i = (thinned->count - 1) % every; i < thinned->count; i += every) {
        const bucket *at = &thinned->at[i];
        double here = place(&p->x, at->step);
        double left = i >= every ? (here + place(&p->x, at[-every].step)) / 2 : 0;
        double right = i + every < thinned->count ? (here + place(&p->x, at[every].step)) / 2 : 1;
        llmc_buffer_printf(p->page,
                           "<s style=\"left:%.2f%%;right:%.2f%%\"></s>"
                           "<u style=\"left:%.2f%%\"></u><em>step %s: %s</em>",
                           100 * left, 100 * (1 - right), 100 * here, llmc_grouped(at->step).text,
                           llmc_brief(at->mean, 4).text);
    }
}

static void write_caption(const plot *p, const llmc_chart *chart, const trace *main_trace) {
    llmc_buffer_printf(p->page, "<figcaption><h2>%s</h2>", chart->title);
    if (chart->curve_name && chart->curve.count && chart->marked.count) {
        llmc_buffer_printf(
            p->page, "<span class=\"curve key\">%s</span><span class=\"marked key\">%s</span>",
            chart->curve_name, chart->marked_name);
    }
    if (p->y.logarithmic) llmc_buffer_printf(p->page, "<span>log scale</span>");
    if (place(&p->y, main_trace->at[0].most) > 1 + ROUNDING) {
        llmc_buffer_printf(p->page, "<span>starts at %s</span>",
                           llmc_brief(main_trace->at[0].most, 4).text);
    }
    llmc_buffer_printf(p->page, "</figcaption>");
}

void llmc_write_chart(llmc_buffer *page, const llmc_chart *chart) {
    trace curve, marked;
    thin(chart->curve, MAX_BUCKETS, &curve);
    thin(chart->marked, MAX_BUCKETS, &marked);
    if (curve.count + marked.count == 0) return;
    const trace *main_trace = curve.count ? &curve : &marked;
    double steps = fmax(chart->last_step, 1);
    plot p = {page,
              {0, steps, fmax(round_tick(steps / 6), 1), false},
              value_scale(chart, &curve, &marked)};

    llmc_buffer_printf(page, "<figure id=\"%s\">", chart->id);
    write_caption(&p, chart, main_trace);
    llmc_buffer_printf(page, "<div class=\"plot\">");
    draw_axes(&p);
    llmc_buffer_printf(page,
                       "<svg viewBox=\"0 0 %d %d\" preserveAspectRatio=\"none\" role=\"img\" "
                       "aria-label=\"%s by step\">",
                       SIDE, SIDE, chart->title);
    draw_trace(&p, &curve, "curve");
    draw_trace(&p, &marked, "marked");
    llmc_buffer_printf(page, "</svg>");
    if (curve.count == 1) draw_dots(&p, &curve, "curve");
    if (marked.count <= MAX_DOTS) draw_dots(&p, &marked, "marked");
    add_readouts(&p, main_trace);
    llmc_buffer_printf(page, "</div></figure>\n");
}

// ---- Several runs on one plot

// Steps of the golden angle keep any number of hues apart.
llmc_figure llmc_color_style(int run) {
    llmc_figure style;
    snprintf(style.text, sizeof style.text, "--color:hsl(%d 65%% 48%%)", (217 + run * 137) % 360);
    return style;
}

// Bands would hide each other, so these are means alone.
static void thin_to_means(const llmc_buffer *curve, trace *thinned) {
    thin(llmc_points_in(curve), OVERLAID_BUCKETS, thinned);
    thinned->width = 1;
    for (bucket *at = thinned->at; at < thinned->at + thinned->count; at++) {
        at->least = at->most = at->mean;
    }
}

void llmc_write_overlay(llmc_buffer *page, const char *kind, const char *unit,
                        const llmc_buffer *curves, int count) {
    trace thinned;
    scale range = {INFINITY, -INFINITY, 0, false};
    double end = 0;
    for (int run = 0; run < count; run++) {
        thin_to_means(&curves[run], &thinned);
        if (thinned.count == 0) continue;
        double own_end = thinned.at[thinned.count - 1].step;
        widen(&range, &thinned, OVERLAID_SETTLING_SHARE * own_end);
        for (int i = 0; i < thinned.count; i++) end = fmax(end, thinned.at[i].step);
    }
    if (range.high < range.low) return;
    end = end > 1e-9 ? end : 1;
    plot p = {page, {0, end, round_tick(end / 6), false}, with_ticks(range)};

    llmc_buffer_printf(
        page,
        "<figure id=\"%s-by-%s\" class=\"overlay\"><figcaption><h2>%s loss by %s</h2>"
        "%s</figcaption><div class=\"plot\">",
        kind, unit, kind, unit, p.y.logarithmic ? "<span>log scale</span>" : "");
    draw_axes(&p);
    for (int run = 0; run < count; run++) {
        thin_to_means(&curves[run], &thinned);
        llmc_buffer_printf(page,
                           "<div class=\"run\" style=\"%s\"><svg viewBox=\"0 0 %d %d\" "
                           "preserveAspectRatio=\"none\" role=\"img\" aria-label=\"run %d\">",
                           llmc_color_style(run).text, SIDE, SIDE, run + 1);
        draw_trace(&p, &thinned, "");
        llmc_buffer_printf(page, "</svg>");
        if (thinned.count <= MAX_DOTS) draw_dots(&p, &thinned, "");
        llmc_buffer_printf(page, "</div>");
    }
    llmc_buffer_printf(page, "</div></figure>\n");
}
