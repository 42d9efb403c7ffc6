// The arena, its image on the host, and the tensors in both.
#include <stdio.h>
#include <stdlib.h>

#include "dev/tests/ops/suite.h"

// The host touches only as much of these as the largest case needs, but AddressSanitizer marks all.
static size_t arena_bytes(const op_suite *suite) {
    return (suite->options->list == OP_LIST_LARGE ? 1024 : 384) * LLMC_MIB;
}
static size_t pool_bytes(const op_suite *suite) { return 4 * arena_bytes(suite); }

bool op_open_memory(op_suite *suite) {
    suite->backend = suite->device->backend;
    suite->image = malloc(arena_bytes(suite));
    suite->first_run = malloc(arena_bytes(suite));
    suite->later_run = malloc(arena_bytes(suite));
    suite->pool = aligned_alloc(LLMC_ALIGNMENT, pool_bytes(suite));
    void *arena = NULL;
    llmc_status status =
        llmc_device_allocate(suite->device, arena_bytes(suite), &arena, &suite->error);
    suite->arena = arena;
    return status == LLMC_OK && suite->image && suite->first_run && suite->later_run && suite->pool;
}

void op_close_memory(op_suite *suite) {
    for (int rank = 0; rank < OP_MAX_RANKS; rank++) llmc_device_close(suite->rank_devices[rank]);
    llmc_device_free(suite->device, suite->workspace);
    llmc_device_free(suite->device, suite->arena);
    free(suite->pool);
    free(suite->later_run);
    free(suite->first_run);
    free(suite->image);
}

// A case that outgrows the suite is a fault in the list itself.
static void require_room(bool fits, const char *what) {
    if (fits) return;
    printf("FAIL a case needs more %s than the suite has\n", what);
    exit(1);
}

static void set_in_parallel(char *bytes, int value, size_t count) {
    enum { PIECE = 1 << 15 };
#pragma omp parallel for if (count > 8 * (size_t)PIECE)
    for (size_t first = 0; first < count; first += PIECE) {
        memset(bytes + first, value, count - first < PIECE ? count - first : PIECE);
    }
}

void *op_allocate(op_suite *suite, int64_t count, size_t element_bytes) {
    llmc_carver carver = {suite->pool, suite->now.pool_used};
    void *memory = llmc_carve(&carver, count, element_bytes);
    require_room(carver.used <= pool_bytes(suite), "host memory");
    suite->now.pool_used = carver.used;
    set_in_parallel(memory, 0, (size_t)count * element_bytes);
    return memory;
}

double *op_doubles(op_suite *suite, int64_t count) {
    return op_allocate(suite, count, sizeof(double));
}

size_t op_row_start(const op_tensor *tensor, int64_t row) {
    const op_layout *layout = &tensor->layout;
    int64_t element = 0;
    for (int axis = 2; axis > 0; axis--) {
        if (layout->extents[axis] == 1) continue;
        element += row % layout->extents[axis] * layout->strides[axis];
        row /= layout->extents[axis];
    }
    return tensor->start + (size_t)(element + row * layout->strides[0]) * tensor->element_bytes;
}

static op_tensor *describe(op_suite *suite, const char *name, llmc_dtype dtype,
                           size_t element_bytes, op_layout layout, size_t base) {
    require_room(suite->now.tensor_count < OP_MAX_TENSORS, "tensors");
    op_tensor *tensor = &suite->now.tensors[suite->now.tensor_count++];
    *tensor = (op_tensor){.name = name, .dtype = dtype, .element_bytes = element_bytes, .rows = 1};
    for (int axis = 0; axis < 3; axis++) {
        layout.extents[axis] = llmc_max(layout.extents[axis], 1);
        tensor->rows *= layout.extents[axis];
    }
    tensor->layout = layout;
    tensor->columns = layout.columns;
    tensor->start = base + (size_t)layout.offset * element_bytes;
    tensor->end = op_row_start(tensor, tensor->rows - 1) + (size_t)layout.columns * element_bytes;
    tensor->data = suite->arena + tensor->start;
    return tensor;
}

static op_tensor *place(op_suite *suite, const char *name, llmc_dtype dtype, size_t element_bytes,
                        op_layout layout) {
    size_t first = suite->now.arena_used;
    op_tensor *tensor = describe(suite, name, dtype, element_bytes, layout, first + OP_GUARD_BYTES);
    size_t end = (size_t)llmc_round_up((int64_t)tensor->end, LLMC_ALIGNMENT) + OP_GUARD_BYTES;
    require_room(end <= arena_bytes(suite), "device memory");
    set_in_parallel(suite->image + first, OP_POISON, end - first);
    suite->now.arena_used = end;
    return tensor;
}

op_tensor *op_place(op_suite *suite, const char *name, llmc_dtype dtype, op_layout layout) {
    return place(suite, name, dtype, llmc_dtype_bytes(dtype), layout);
}

op_tensor *op_view(op_suite *suite, const char *name, const op_tensor *base, op_layout layout) {
    op_tensor *view = describe(suite, name, base->dtype, base->element_bytes, layout, base->start);
    view->data = (char *)base->data + (view->start - base->start);
    return view;
}

op_tensor *op_extend(op_suite *suite, op_tensor *tensor, int64_t lead, float mean,
                     float deviation) {
    if (!lead || suite->now.stopped) return tensor;
    llmc_fill fill = {tensor->dtype, lead * tensor->layout.strides[0], NULL, mean, deviation,
                      .key = 1};
    size_t lead_bytes = (size_t)fill.count * tensor->element_bytes;
    size_t bytes = lead_bytes + tensor->end - tensor->start;
    llmc_status status = llmc_device_allocate(suite->device, bytes, &fill.out, &suite->error);
    if (!op_succeeded(suite, status)) return tensor;
    tensor->data = fill.out;
    tensor->tail = (char *)fill.out + lead_bytes;
    const llmc_backend *backend = suite->backend;
    op_succeeded(suite,
                 mean != 0 || deviation != 0
                     ? backend->fill(&suite->context, &fill, &suite->error)
                     : backend->set_bytes(&suite->context, fill.out, 0, bytes, &suite->error));
    return tensor;
}

void op_free_extensions(op_suite *suite) {
    for (int i = 0; i < suite->now.tensor_count; i++) {
        if (suite->now.tensors[i].tail) llmc_device_free(suite->device, suite->now.tensors[i].data);
    }
}

op_layout op_matrix(int64_t rows, int64_t columns, int64_t gap, int64_t offset) {
    return (op_layout){{rows}, {columns + gap}, columns, offset};
}

op_tensor *op_output(op_suite *suite, const char *name, llmc_dtype dtype, int64_t rows,
                     int64_t columns) {
    return op_place(suite, name, dtype, op_matrix(rows, columns, 0, 0));
}

op_tensor *op_input(op_suite *suite, const char *name, llmc_dtype dtype, int64_t rows,
                    int64_t columns, double deviation) {
    return op_randomize(suite, op_output(suite, name, dtype, rows, columns), 0, deviation);
}

op_tensor *op_gradient(op_suite *suite, const char *name, int64_t rows, int64_t columns,
                       bool accumulate) {
    op_tensor *gradient = op_output(suite, name, LLMC_F32, rows, columns);
    return accumulate ? op_randomize(suite, gradient, 0, 1) : gradient;
}

op_tensor *op_bytes(op_suite *suite, const char *name, const void *host, size_t bytes) {
    op_tensor *tensor = place(suite, name, LLMC_F32, 1, op_matrix(1, (int64_t)bytes, 0, 0));
    if (host) memcpy(suite->image + tensor->start, host, bytes);
    return tensor;
}

double op_round(llmc_dtype dtype, double value) {
    if (dtype == LLMC_BF16) return llmc_from_bf16(llmc_to_bf16((float)value));
    return dtype == LLMC_F16 ? llmc_from_f16(llmc_to_f16((float)value)) : (float)value;
}

op_tensor *op_randomize(op_suite *suite, op_tensor *tensor, double mean, double deviation) {
    int64_t count = tensor->rows * tensor->columns;
    uint64_t key = op_draw(&suite->now.dice);
    tensor->values = op_doubles(suite, count);
#pragma omp parallel for if (count > OP_PARALLEL_WORK / 4)
    for (int64_t i = 0; i < count; i++) {
        tensor->values[i] = mean + deviation * llmc_random_normal(key, (uint64_t)i);
    }
    op_store(suite, tensor);
    return tensor;
}

void op_store(op_suite *suite, op_tensor *tensor) {
    llmc_dtype rounding = tensor->dtype == LLMC_F32 ? suite->now.input_dtype : tensor->dtype;
#pragma omp parallel for if (tensor->rows * tensor->columns > OP_PARALLEL_WORK)
    for (int64_t row = 0; row < tensor->rows; row++) {
        char *stored = suite->image + op_row_start(tensor, row);
        double *values = tensor->values + row * tensor->columns;
        for (int64_t column = 0; column < tensor->columns; column++) {
            values[column] = op_round(rounding, values[column]);
            llmc_store(stored, tensor->dtype, column, (float)values[column]);
        }
    }
}

double *op_fetch(op_suite *suite, const op_tensor *tensor) {
    double *values = op_doubles(suite, tensor->rows * tensor->columns);
#pragma omp parallel for if (tensor->rows * tensor->columns > OP_PARALLEL_WORK)
    for (int64_t row = 0; row < tensor->rows; row++) {
        const char *stored = suite->image + op_row_start(tensor, row);
        for (int64_t column = 0; column < tensor->columns; column++) {
            values[row * tensor->columns + column] = llmc_load(stored, tensor->dtype, column);
        }
    }
    return values;
}

double *op_initial(op_suite *suite, const op_tensor *tensor) {
    int64_t count = tensor->rows * tensor->columns;
    double *values = op_doubles(suite, count);
    if (tensor->values) memcpy(values, tensor->values, (size_t)count * sizeof *values);
    return values;
}

op_tensor *op_place_like(op_suite *suite, const op_tensor *model) {
    if (!model) return NULL;
    op_tensor *tensor = op_output(suite, model->name, model->dtype, model->rows, model->columns);
    tensor->values = model->values;
    if (tensor->values) op_store(suite, tensor);
    return tensor;
}
