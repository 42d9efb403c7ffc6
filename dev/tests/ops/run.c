// Runs a call, and checks that it keeps to its outputs and repeats bit for bit.
#include "dev/tests/ops/suite.h"

// The workspaces lie between guard bands: guard, workspace, guard, workspace, guard.
static size_t workspace_pitch(const op_suite *suite) {
    int64_t bytes = (int64_t)suite->context.workspace_bytes;
    return OP_GUARD_BYTES + (size_t)llmc_round_up(bytes, LLMC_ALIGNMENT);
}

static size_t workspace_span(const op_suite *suite) {
    return (size_t)suite->now.workspaces * workspace_pitch(suite) + OP_GUARD_BYTES;
}

void *op_workspace(const op_suite *suite, int index) {
    return suite->workspace + (size_t)index * workspace_pitch(suite) + OP_GUARD_BYTES;
}

void op_reserve_workspaces(op_suite *suite, size_t bytes, int count) {
    if (suite->now.stopped) return;
    suite->context.workspace_bytes = bytes;
    suite->now.workspaces = count;
    if (workspace_span(suite) > suite->workspace_capacity) {
        llmc_device_free(suite->device, suite->workspace);
        size_t capacity = workspace_span(suite) + 64 * LLMC_MIB;
        void *memory = NULL;
        llmc_status status = llmc_device_allocate(suite->device, capacity, &memory, &suite->error);
        suite->workspace = memory;
        suite->workspace_capacity = status == LLMC_OK ? capacity : 0;
        if (!op_succeeded(suite, status)) return;
    }
    suite->context.workspace = op_workspace(suite, 0);
}

void op_reserve_layer_workspace(op_suite *suite, llmc_layer_shape shape) {
    const llmc_device_info *info = &suite->device->info;
    shape.dtype = suite->now.dtype;
    shape.rows = llmc_max(shape.rows, 1);
    shape.width = llmc_max(shape.width, 1);
    shape.head_size = llmc_max(shape.head_size, 1);
    op_reserve_workspaces(suite, llmc_sizing_for(info)->layers(info, &shape), 1);
}

static bool set_bytes(op_suite *suite, void *to, int value, size_t bytes) {
    return !bytes || op_succeeded(suite, suite->backend->set_bytes(&suite->context, to, value,
                                                                   bytes, &suite->error));
}

static bool copy_tails(op_suite *suite, bool to_arena) {
    for (int i = 0; i < suite->now.tensor_count; i++) {
        const op_tensor *tensor = &suite->now.tensors[i];
        if (!tensor->tail) continue;
        size_t bytes = tensor->end - tensor->start;
        char *home = suite->arena + tensor->start;
        llmc_copy_rows copy = {
            1, bytes, bytes, bytes, to_arena ? tensor->tail : home, to_arena ? home : tensor->tail};
        llmc_status status = suite->backend->copy_rows(&suite->context, &copy, &suite->error);
        if (!op_succeeded(suite, status)) return false;
    }
    return true;
}

// The first run finds NaN in its workspace, the second zeros, and later ones what was left there.
bool op_prepare_run(op_suite *suite, const char *step, int run) {
    if (suite->now.stopped || run >= suite->now.runs) return false;
    suite->now.step = step;
    if (run == 0 && suite->now.workspaces) {
        if (!set_bytes(suite, suite->workspace, OP_POISON, workspace_span(suite))) return false;
    }
    for (int i = 0; run == 1 && i < suite->now.workspaces; i++) {
        if (!set_bytes(suite, op_workspace(suite, i), 0, suite->context.workspace_bytes)) {
            return false;
        }
    }
    return op_succeeded(suite, llmc_upload(&suite->context, suite->arena, suite->image,
                                           suite->now.arena_used, &suite->error)) &&
           copy_tails(suite, false);
}

static void check_guard(op_suite *suite, const char *start, const char *where) {
    uint8_t guard[OP_GUARD_BYTES];
    llmc_status status = llmc_download(&suite->context, guard, start, sizeof guard, &suite->error);
    if (!op_succeeded(suite, status)) return;
    for (size_t i = 0; i < sizeof guard; i++) {
        if (guard[i] == OP_POISON) continue;
        op_fail(suite, "wrote at byte %zu of the guard %s its workspace of %zu bytes", i, where,
                suite->context.workspace_bytes);
        return;
    }
}

static size_t first_difference(const char *a, const char *b, size_t bytes) {
    enum { PIECE = 1 << 16 };
    size_t at = bytes;
#pragma omp parallel for reduction(min : at) if (bytes > 8 * (size_t)PIECE)
    for (size_t first = 0; first < bytes; first += PIECE) {
        size_t count = bytes - first < PIECE ? bytes - first : PIECE;
        if (first < at && memcmp(a + first, b + first, count) != 0) at = first;
    }
    while (at < bytes && a[at] == b[at]) at++;
    return at;
}

// Says where two images differ, by the nearest tensor.
static void check_equal(op_suite *suite, const char *a, const char *b, const char *what) {
    size_t at = first_difference(a, b, suite->now.arena_used);
    if (at == suite->now.arena_used) return;
    const op_tensor *nearest = suite->now.tensors;
    for (int i = 0; i < suite->now.tensor_count; i++) {
        const op_tensor *tensor = &suite->now.tensors[i];
        if (at + OP_GUARD_BYTES + LLMC_ALIGNMENT < tensor->start) continue;
        if (at >= nearest->end + OP_GUARD_BYTES) nearest = tensor;
    }
    double bytes = (double)at - (double)nearest->start;
    long long element = (long long)floor(bytes / (double)nearest->element_bytes);
    long long stride = llmc_max(nearest->layout.strides[0], 1);
    op_fail(suite, "%s at %s[%lld] (row %lld of %lld, column %lld of %lld)", what, nearest->name,
            element, element / stride, (long long)nearest->rows, element % stride,
            (long long)nearest->columns);
    suite->now.runs = 2;
}

static void adopt_output(op_suite *suite, const op_tensor *tensor) {
    size_t row_bytes = (size_t)tensor->columns * tensor->element_bytes;
#pragma omp parallel for if (tensor->rows * tensor->columns > 8 * (int64_t)OP_PARALLEL_WORK)
    for (int64_t row = 0; row < tensor->rows; row++) {
        size_t start = op_row_start(tensor, row);
        memcpy(suite->image + start, suite->first_run + start, row_bytes);
    }
}

void op_finish_run(op_suite *suite, int run, llmc_status status, const op_tensor *const *outputs,
                   size_t output_count) {
    if (!op_succeeded(suite, status) || !copy_tails(suite, true)) return;
    if (!op_succeeded(suite, llmc_synchronize(&suite->context, &suite->error))) return;
    status = llmc_download(&suite->context, run ? suite->later_run : suite->first_run, suite->arena,
                           suite->now.arena_used, &suite->error);
    if (!op_succeeded(suite, status)) return;
    if (run) check_equal(suite, suite->first_run, suite->later_run, "a later run gave other bits");
    if (run + 1 < suite->now.runs) return;

    for (int i = 0; i < suite->now.workspaces; i++) {
        const char *workspace = op_workspace(suite, i);
        check_guard(suite, workspace - OP_GUARD_BYTES, "before");
        check_guard(suite, workspace + suite->context.workspace_bytes, "after");
    }
    for (size_t i = 0; i < output_count; i++) {
        if (outputs[i]) adopt_output(suite, outputs[i]);
    }
    check_equal(suite, suite->image, suite->first_run, "wrote outside its outputs");
}
