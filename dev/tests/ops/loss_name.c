// How a loss case is named. The name seeds its inputs.
#include "dev/tests/ops/loss.h"

static void describe_options(op_text *text, const loss_spec *spec) {
    static const char *const REDUCTIONS[] = {"mean", "sum", "none"};
    static const char *const OUTPUTS[] = {"loss", "logp",      "entropy",
                                          "lse",  "predicted", "accuracy"};
    op_append(text, " %s", REDUCTIONS[spec->reduction]);
    op_number(text, "denominator", spec->denominator);
    op_number(text, "smoothing", spec->label_smoothing);
    op_number(text, "z_loss", spec->z_loss);
    op_number(text, "softcap", spec->softcap);
    op_number(text, "temperature", spec->temperature);
    op_number(text, "shift", (double)spec->shift);
    op_number(text, "T", (double)spec->sequence_length);
    op_flag(text, "class_weights", spec->class_weights);
    op_number(text, "token_weights", spec->token_weights);
    op_flag(text, "token_scaling", spec->token_scaling);
    op_flag(text, "ignore_index", spec->own_ignore_index);
    for (int i = 0; i < LOSS_OUTPUTS; i++) op_flag(text, OUTPUTS[i], spec->outputs & BIT(i));
    for (int i = 0; i < LOSS_UPSTREAMS; i++) {
        if (spec->upstreams & BIT(i)) op_append(text, " d%s", OUTPUTS[i]);
    }
    op_number(text, "upstream_gap", (double)spec->upstream_gap);
    op_number(text, "loss_scale", spec->loss_scale);
    op_flag(text, "saved", spec->saved);
    op_number(text, "ranks", spec->ranks);
    op_flag(text, "uneven", spec->uneven);
}

static void describe_logits(op_text *text, const loss_spec *spec) {
    op_number(text, "limit", (double)spec->limit);
    op_number(text, "filter_eps", spec->filter_eps);
    op_number(text, "bias", spec->bias_deviation);
    op_flag(text, "no_dx", spec->no_dx);
    op_flag(text, "no_dweight", spec->no_dweight);
    op_flag(text, "narrow_dx", spec->narrow_dx);
    op_flag(text, "narrow_dweight", spec->narrow_dweight);
    op_flag(text, "accumulate", spec->accumulate);
    op_flag(text, "bound", spec->counted_rows_bound);
    op_number(text, "calls", (double)spec->calls);
    op_flag(text, "fp8", spec->fp8);
    op_flag(text, "in_place", spec->in_place);
    op_flag(text, "soft_labels", spec->soft_labels);
    op_flag(text, "probabilities", spec->probabilities);
}

static void describe_inputs(op_text *text, const loss_spec *spec) {
    static const char *const IGNORING[] = {"ignored", "first_ignored", "unevenly_ignored"};
    op_number(text, "gap", (double)spec->gap);
    op_number(text, "offset", (double)spec->offset);
    op_number(text, IGNORING[spec->ignoring], spec->ignored);
    op_number(text, "logit_mean", spec->logit_mean);
    op_number(text, "logit_deviation", spec->logit_deviation);
    op_number(text, "x_mean", spec->x_mean);
    op_number(text, "label_loss", spec->label_loss);
    op_number(text, "every", (double)spec->planted_every);
    op_number(text, "label", (double)spec->bad_label);
}

op_text op_name_loss(const loss_spec *spec) {
    static const char *const MODES[] = {"fused", "lean", "full"};
    op_text text = {{0}};
    op_append(&text, "%s N=%lld V=%lld", spec->name, (long long)spec->rows + spec->lead_rows,
              (long long)spec->vocabulary + spec->lead_classes);
    if (spec->width) op_append(&text, " D=%lld %s", (long long)spec->width, MODES[spec->mode]);
    describe_options(&text, spec);
    describe_logits(&text, spec);
    describe_inputs(&text, spec);
    return text;
}
