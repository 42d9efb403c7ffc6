// CUDA graphs. A pass over a micro-batch of the full size queues the same few hundred kernels every
// time, so it is captured once and then launched whole, which shortens the gaps between them.
#include "llmc/model/internal.h"

// A group's collectives, and a matrix that is half written, need the host as the pass runs.
static bool repeats(const llmc_model *model) {
    return model->pass.sequences == model->options.batch &&
           model->pass.length == model->options.length && !model->group && !model->being_quantized;
}

static llmc_status run(llmc_model *model, llmc_direction direction, llmc_error *error) {
    return direction == LLMC_FORWARD ? llmc_transformer_forward(model, error)
                                     : llmc_transformer_backward(model, error);
}

// The model's own stream may be the default one, which cannot be captured.
static llmc_status capture(llmc_model *model, llmc_direction direction, void **graph,
                           llmc_error *error) {
    LLMC_TRY(model->backend->begin_capture(model->context.device, &model->context.stream, error));
    llmc_status status = run(model, direction, error);
    llmc_status ended =
        model->backend->end_capture(&model->context, status == LLMC_OK ? graph : NULL, error);
    model->context.stream = model->options.stream;
    return status == LLMC_OK ? ended : status;
}

llmc_status llmc_run_pass(llmc_model *model, llmc_direction direction, llmc_error *error) {
    if (!model->backend->begin_capture || !repeats(model)) return run(model, direction, error);
    bool accumulates = direction == LLMC_BACKWARD && model->micro_batches > 0;
    llmc_graph *graph = &model->graphs[(direction + accumulates) * 2 + model->pass.has_documents];
    if (!graph->has_run) { // the first time loads the kernels
        graph->has_run = true;
        return run(model, direction, error);
    }
    if (!graph->captured) LLMC_TRY(capture(model, direction, &graph->captured, error));
    return model->backend->launch_graph(&model->context, graph->captured, error);
}

void llmc_free_graphs(llmc_model *model) {
    for (llmc_graph *graph = model->graphs; graph < model->graphs + LLMC_GRAPHS; graph++) {
        if (graph->captured) model->backend->free_graph(model->context.device, graph->captured);
    }
}
