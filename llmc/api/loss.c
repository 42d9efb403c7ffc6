#include "llmc/api/loss.h"

#include <inttypes.h>

// Back ends take NULL labels to mean soft labels, so a call that reads none points here.
static const int64_t unread_labels[1] = {LLMC_IGNORE_INDEX};

static llmc_status complete_rows(llmc_loss *loss, llmc_error *error) {
    LLMC_TRY(llmc_check_count(loss->rows, 0, "loss->rows", error));
    LLMC_TRY(llmc_check_count(loss->shift, 0, "loss->shift", error));
    LLMC_TRY(llmc_check_count(loss->sequence_length, 0, "loss->sequence_length", error));
    if (loss->sequence_length == 0) loss->sequence_length = llmc_max(loss->rows, 1);
    LLMC_REQUIRE(loss->rows % loss->sequence_length == 0, error,
                 "loss->rows (%" PRId64 ") must be a multiple of sequence_length (%" PRId64 ")",
                 loss->rows, loss->sequence_length);
    if (!loss->has_ignore_index) loss->ignore_index = LLMC_IGNORE_INDEX;
    loss->has_ignore_index = true;
    return LLMC_OK;
}

static llmc_status complete_options(llmc_loss *loss, llmc_error *error) {
    LLMC_REQUIRE((unsigned)loss->reduction <= LLMC_REDUCTION_NONE, error,
                 "loss->reduction is %d: use LLMC_REDUCTION_MEAN, _SUM or _NONE",
                 (int)loss->reduction);
    LLMC_REQUIRE(loss->label_smoothing >= 0 && loss->label_smoothing <= 1, error,
                 "loss->label_smoothing is %g: it must be from 0 to 1", loss->label_smoothing);
    LLMC_TRY(llmc_check_amount(loss->denominator, "loss->denominator", error));
    LLMC_TRY(llmc_check_amount(loss->z_loss, "loss->z_loss", error));
    LLMC_TRY(llmc_check_amount(loss->softcap, "loss->softcap", error));
    LLMC_TRY(llmc_check_amount(loss->temperature, "loss->temperature", error));
    if (loss->temperature == 0) loss->temperature = 1;
    LLMC_REQUIRE(isfinite(1 / loss->temperature), error,
                 "loss->temperature is %g: too small to divide by", loss->temperature);
    LLMC_REQUIRE(loss->softcap == 0 || isfinite(1 / loss->softcap), error,
                 "loss->softcap is %g: too small to divide by", loss->softcap);
    LLMC_REQUIRE(loss->saved || !loss->reuse_saved || loss->rows == 0, error,
                 "loss->reuse_saved is set, but loss->saved is NULL");
    return LLMC_OK;
}

static llmc_status complete_upstream(llmc_upstream *upstream, int64_t rows, const char *name,
                                     llmc_error *error) {
    if (!upstream->values) upstream->stride = 0;
    llmc_axis axis = {rows, upstream->stride};
    return llmc_check_axes(&axis, 1, name, error);
}

static llmc_status complete_upstreams(llmc_loss *loss, llmc_error *error) {
    if (loss->reduction != LLMC_REDUCTION_NONE) loss->loss_upstream.stride = 0;
    LLMC_TRY(complete_upstream(&loss->loss_upstream, loss->rows, "loss->loss_upstream", error));
    LLMC_TRY(complete_upstream(&loss->log_probability_upstream, loss->rows,
                               "loss->log_probability_upstream", error));
    LLMC_TRY(
        complete_upstream(&loss->entropy_upstream, loss->rows, "loss->entropy_upstream", error));
    return complete_upstream(&loss->log_sum_exp_upstream, loss->rows, "loss->log_sum_exp_upstream",
                             error);
}

static llmc_status check_shards(const llmc_vocabulary_shards *shards, int64_t vocabulary,
                                llmc_error *error) {
    LLMC_TRY(llmc_check_count(shards->ranks, 1, "loss->shards->ranks", error));
    LLMC_REQUIRE(shards->rank >= 0 && shards->rank < shards->ranks, error,
                 "loss->shards->rank is %d: it must be from 0 to %d", shards->rank,
                 shards->ranks - 1);
    const int64_t *bounds = shards->bounds;
    LLMC_REQUIRE(bounds, error, "loss->shards->bounds is NULL");
    LLMC_REQUIRE(bounds[0] == 0, error, "loss->shards->bounds must start at 0, not %" PRId64,
                 bounds[0]);
    for (int32_t rank = 0; rank < shards->ranks; rank++) {
        LLMC_REQUIRE(bounds[rank + 1] > bounds[rank], error,
                     "loss->shards->bounds must rise: rank %d's shard [%" PRId64 ", %" PRId64
                     ") is empty",
                     rank, bounds[rank], bounds[rank + 1]);
    }
    LLMC_TRY(llmc_check_count(bounds[shards->ranks], 1, "the last of loss->shards->bounds", error));
    int64_t held = bounds[shards->rank + 1] - bounds[shards->rank];
    LLMC_REQUIRE(held == vocabulary, error,
                 "logits->vocabulary is %" PRId64
                 ", but loss->shards->bounds gives rank %d %" PRId64 " classes",
                 vocabulary, shards->rank, held);
    return LLMC_OK;
}

static llmc_status check_soft_labels(const llmc_loss *loss, llmc_error *error) {
    const char *clash = loss->labels                            ? "labels"
                        : loss->shift                           ? "shift"
                        : loss->log_probability                 ? "log_probability"
                        : loss->log_probability_upstream.values ? "log_probability_upstream"
                        : loss->token_scaling                   ? "token_scaling"
                        : loss->accuracy                        ? "accuracy"
                                                                : NULL;
    LLMC_REQUIRE(!clash, error, "logits->soft_labels excludes loss->%s", clash);
    return LLMC_OK;
}

llmc_status llmc_import_loss(llmc_imported_loss *ours, const llmc_loss *loss, int64_t vocabulary,
                             bool soft_labels, llmc_error *error) {
    LLMC_REQUIRE(loss, error, "loss is NULL");
    LLMC_TRY(LLMC_IMPORT(&ours->loss, loss, error));
    LLMC_TRY(llmc_check_count(vocabulary, 1, "logits->vocabulary", error));
    LLMC_TRY(complete_rows(&ours->loss, error));
    LLMC_TRY(complete_options(&ours->loss, error));
    LLMC_TRY(complete_upstreams(&ours->loss, error));

    const llmc_vocabulary_shards *shards = ours->loss.shards;
    LLMC_TRY(LLMC_IMPORT(&ours->shards, shards, error));
    if (shards) {
        ours->loss.shards = &ours->shards;
        LLMC_TRY(check_shards(&ours->shards, vocabulary, error));
    }
    const int64_t shape[] = {ours->loss.rows,
                             shards ? ours->shards.bounds[ours->shards.ranks] : vocabulary};
    LLMC_TRY(llmc_check_volume(shape, LLMC_COUNT(shape), "loss->rows * vocabulary", error));

    ours->lacks_labels = !soft_labels && !ours->loss.labels && ours->loss.rows > 0;
    if (soft_labels) return check_soft_labels(&ours->loss, error);
    if (!ours->loss.labels) ours->loss.labels = unread_labels;
    return LLMC_OK;
}

llmc_status llmc_check_loss_pointers(const llmc_imported_loss *imported, llmc_error *error) {
    const llmc_loss *loss = &imported->loss;
    LLMC_REQUIRE(!imported->lacks_labels, error, "loss->labels is NULL");
    LLMC_REQUIRE(!loss->shards || loss->shards->all_gather || loss->reuse_saved, error,
                 "loss->shards->all_gather is NULL");
    const llmc_pointer pointers[] = {
        {"loss->labels", loss->labels, sizeof(int64_t), false},
        {"loss->class_weights", loss->class_weights, sizeof(float), false},
        {"loss->token_weights", loss->token_weights, sizeof(float), false},
        {"loss->loss", loss->loss, sizeof(float), false},
        {"loss->log_probability", loss->log_probability, sizeof(float), false},
        {"loss->entropy", loss->entropy, sizeof(float), false},
        {"loss->log_sum_exp", loss->log_sum_exp, sizeof(float), false},
        {"loss->predicted", loss->predicted, sizeof(int64_t), false},
        {"loss->accuracy", loss->accuracy, sizeof(float), false},
        {"loss->loss_upstream", loss->loss_upstream.values, sizeof(float), false},
        {"loss->log_probability_upstream", loss->log_probability_upstream.values, sizeof(float),
         false},
        {"loss->entropy_upstream", loss->entropy_upstream.values, sizeof(float), false},
        {"loss->log_sum_exp_upstream", loss->log_sum_exp_upstream.values, sizeof(float), false},
        {"loss->saved", loss->saved, 16, false},
    };
    return llmc_check_pointers(pointers, LLMC_COUNT(pointers), error);
}

llmc_status llmc_complete_stride(int64_t *stride, int64_t rows, int64_t columns, const char *name,
                                 llmc_error *error) {
    if (*stride == 0) *stride = columns;
    LLMC_REQUIRE(*stride >= columns, error,
                 "%s is %" PRId64 ", less than the %" PRId64 " elements of a row", name, *stride,
                 columns);
    llmc_axis axis = {rows, *stride};
    return llmc_check_axes(&axis, 1, name, error);
}
