#include <stdlib.h>

#include "llmc/loss_row.h"
#include "llmc/model/model.h"

static void add_segment(llmc_model *model, int64_t first, int64_t stop, bool is_private) {
    llmc_segment segment = {first, stop - first, stop - first, model->state_elements,
                            .decays = first < model->layout.matrix_elements};
    if (is_private) {
        segment.holding = LLMC_PRIVATE;
        segment.piece = llmc_held_classes(model) * model->config.width;
    } else if (model->options.shard_optimizer && model->ranks > 1) {
        segment.holding = LLMC_SHARDED;
        segment.piece /= model->ranks;
    }
    model->state_elements += is_private ? segment.count : segment.piece;
    model->segments[model->segment_count++] = segment;
}

static void list_segments(llmc_model *model) {
    const llmc_tensor_layout *layout = &model->layout;
    if (model->ranks == 1) add_segment(model, 0, layout->matrix_elements, false);
    for (llmc_tensor_role role = 0; model->ranks > 1 && role <= LLMC_TENSOR_HEAD; role++) {
        llmc_tensor_role next = role == LLMC_TENSOR_HEAD ? LLMC_TENSOR_QKV_WEIGHT : role + 1;
        add_segment(model, layout->of[role].offset, layout->of[next].offset,
                    llmc_is_split(model, role));
    }
    for (int64_t layer = 0; model->ranks > 1 && layer < model->config.layers; layer++) {
        add_segment(model, llmc_tensor_offset(layout, LLMC_TENSOR_QKV_WEIGHT, layer),
                    llmc_tensor_offset(layout, LLMC_TENSOR_QKV_WEIGHT, layer + 1), false);
    }
    add_segment(model, layout->matrix_elements, layout->elements, false);
}

static llmc_status split_vocabulary(llmc_model *model, llmc_error *error) {
    int64_t vocabulary = model->config.vocabulary;
    LLMC_REQUIRE(vocabulary >= model->ranks, error,
                 "a vocabulary of %lld cannot be split over %d ranks", (long long)vocabulary,
                 (int)model->ranks);
    int64_t *bounds = model->bounds = malloc(((size_t)model->ranks + 1) * sizeof *bounds);
    if (!bounds) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    for (int32_t rank = 0; rank <= model->ranks; rank++) {
        bounds[rank] = vocabulary * rank / model->ranks;
    }
    model->shards = (llmc_vocabulary_shards){
        sizeof model->shards, model->rank, model->ranks, bounds, llmc_gather_statistics, model};
    return LLMC_OK;
}

llmc_status llmc_model_divide(llmc_model *model, llmc_error *error) {
    llmc_model_options *options = &model->options;
    if (options->group || !options->ranks) options->ranks = llmc_group_ranks(options->group);
    LLMC_REQUIRE(options->ranks > 0 && options->ranks <= LLMC_MAX_RANKS, error,
                 "there are %d ranks; a group has 1 to %d", (int)options->ranks, LLMC_MAX_RANKS);
    model->rank = llmc_group_rank(options->group);
    model->ranks = options->ranks;
    model->group = model->ranks > 1 ? options->group : NULL;

    int64_t head_rows = model->config.vocabulary;
    if (options->vocabulary_parallel && model->ranks > 1) {
        LLMC_TRY(split_vocabulary(model, error));
        head_rows = llmc_ceil_div(head_rows, model->ranks) +
                    (model->config.untied_head ? 0 : LLMC_BLANK_ROWS);
    }
    model->layout = llmc_tensor_layout_of(&model->config, head_rows,
                                          options->shard_optimizer ? model->ranks : 1);
    model->segments =
        calloc((size_t)model->config.layers + LLMC_FIRST_BLOCK_SEGMENT + 1, sizeof(llmc_segment));
    if (!model->segments) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    list_segments(model);
    return LLMC_OK;
}

// In a ring, a rank sends (ranks - 1) / ranks of a buffer for each collective, and twice that for
// an all-reduce.
void llmc_model_count_traffic(const llmc_model *model, llmc_memory_plan *plan) {
    uint64_t others = (uint64_t)model->ranks - 1, bytes = llmc_dtype_bytes(model->dtype);
    if (model->options.inference_only) return;
    for (int64_t i = 0; i < model->segment_count; i++) {
        const llmc_segment *segment = &model->segments[i];
        if (segment->holding == LLMC_PRIVATE) continue;
        uint64_t each = sizeof(float) + (segment->holding == LLMC_SHARDED ? bytes : sizeof(float));
        plan->sent_per_step += (uint64_t)segment->count * each / (others + 1) * others;
    }
    if (!model->bounds) return;
    uint64_t passes = model->config.untied_head ? 1 : 3; // of hidden states; see vocabulary.c
    uint64_t row = (uint64_t)model->config.width * (passes * bytes + sizeof(float)) +
                   (others + 1) * sizeof(llmc_row_statistics) + 2 * sizeof(int32_t);
    plan->sent_per_micro_batch =
        others * (uint64_t)(model->options.batch * model->options.length) * row;
}

llmc_share llmc_share_within(llmc_share share, int64_t first, int64_t stop) {
    first = llmc_max(first, share.first);
    stop = llmc_min(stop, share.stop);
    if (first >= stop) return (llmc_share){0};
    int64_t skipped = first - share.first;
    return (llmc_share){first, stop, share.offset + skipped, share.state_offset + skipped};
}

llmc_share llmc_held_share(const llmc_model *model, int32_t rank, const llmc_tensor_info *tensor) {
    llmc_share share = {0, tensor->rows * tensor->columns,
                        .offset = llmc_tensor_offset(&model->layout, tensor->role, tensor->layer)};
    if (llmc_is_split(model, tensor->role)) {
        share.first = model->bounds[rank] * tensor->columns;
        share.stop = model->bounds[rank + 1] * tensor->columns;
    }
    return share;
}

llmc_share llmc_updated_share(const llmc_model *model, int32_t rank,
                              const llmc_tensor_info *tensor) {
    llmc_share share = llmc_held_share(model, rank, tensor);
    const llmc_segment *segment = model->segments;
    while (share.offset >= segment->first + segment->count) segment++;
    int64_t piece_first = llmc_piece_first(segment, rank) - share.offset; // in the share
    share.state_offset = segment->state_first - piece_first;
    if (segment->holding != LLMC_SHARDED) return share;
    return llmc_share_within(share, piece_first, piece_first + segment->piece);
}
