// What a case is made of: guarded tensors, checked runs and comparisons.
//
// A case's tensors lie in one arena on the device, of which the host keeps an image. Every byte
// that is not an input starts as 0xff, which is a NaN in all three dtypes.
#ifndef LLMC_TESTS_OPS_SUITE_H
#define LLMC_TESTS_OPS_SUITE_H

#include "dev/tests/ops/cases.h"
#include "llmc/backend.h"
#include "llmc/base/dtype.h"
#include "llmc/base/random.h"

enum {
    OP_POISON = 0xff,
    OP_GUARD_BYTES = 2048,
    OP_MAX_TENSORS = 96,
    OP_MAX_RANKS = 8,
    OP_PARALLEL_WORK = 1 << 13, // less is not worth waking threads for
};

#define OP_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

#define OP_PICK(dice, array) ((array)[op_draw(dice) % LLMC_COUNT(array)])

// ---- Random choices

typedef struct op_dice {
    uint64_t key, counter;
} op_dice;

static inline uint64_t op_draw(op_dice *dice) { return llmc_random(dice->key, dice->counter++); }
static inline int64_t op_between(op_dice *dice, int64_t least, int64_t most) {
    return least + (int64_t)(op_draw(dice) % (uint64_t)(most - least + 1));
}
static inline bool op_chance(op_dice *dice, double chance) {
    return llmc_random_uniform(dice->key, dice->counter++) < chance;
}

// ---- The suite

// Rows have up to three indices. The first varies slowest, and extents of 0 count as 1.
typedef struct op_layout {
    int64_t extents[3], strides[3];
    int64_t columns;
    int64_t offset; // elements from an aligned address, or from the start of a view's base
} op_layout;

typedef struct op_tensor {
    const char *name;
    llmc_dtype dtype;
    size_t element_bytes;
    op_layout layout;
    int64_t rows, columns;
    size_t start, end; // bytes in the arena
    void *data;        // on the device
    double *values;    // an input's, dense [rows, columns]
    char *tail;        // with op_extend: where it lies in the larger tensor at `data`
} op_tensor;

typedef struct op_record {
    const char *name;
    const double *values;
    int64_t count;
} op_record;

typedef struct op_suite {
    llmc_device *device;
    const llmc_backend *backend;
    const op_options *options;
    llmc_device *rank_devices[OP_MAX_RANKS];
    struct op_suite *cpu; // runs each case first, when the two are compared

    char *arena, *workspace; // on the device
    char *image, *first_run, *later_run, *pool;
    size_t workspace_capacity;

    const char *operation;
    op_tally *tallies; // by dtype
    bool device_failed;

    // The case that is running.
    struct {
        llmc_dtype dtype;
        // Inputs are rounded to this too, so that a CPU can follow a bf16 layer case in fp32.
        llmc_dtype input_dtype;
        op_dice dice;
        size_t arena_used, pool_used;
        op_tensor tensors[OP_MAX_TENSORS];
        int tensor_count;
        op_record records[OP_MAX_TENSORS];
        int record_count;
        int workspaces;
        int runs; // of each call; all must give the same bits
        const char *step;
        bool stopped; // a call failed, so nothing after it means anything
        char failure[768], errors[768];
        double float64_error, cpu_error;
    } now;
    llmc_context context;
    llmc_error error;
} op_suite;

typedef enum op_tier {
    OP_SMALL, // in the small list and the default one
    OP_USUAL,
    OP_GPU, // in the default list of a GPU
    OP_LARGE,
} op_tier;

typedef void op_body(op_suite *suite, const void *spec);

// A case's description: it names the case, and seeds its inputs.
typedef struct op_text {
    char text[320];
} op_text;

void op_append(op_text *text, const char *format, ...) OP_PRINTF(2);
// Each adds " name" or " name=value", unless the value is 0.
void op_flag(op_text *text, const char *name, bool value);
void op_number(op_text *text, const char *name, double value);

// An operation of ops.h, in one dtype.
void op_case(op_suite *suite, op_tier tier, llmc_dtype dtype, op_body *body, const void *spec,
             const op_text *description);
// A layer operation: in fp32, and on a GPU in bf16 too.
void op_layer_case(op_suite *suite, op_tier tier, op_body *body, const void *spec,
                   const op_text *description);

void op_fail(op_suite *suite, const char *format, ...) OP_PRINTF(2);
// Stops the case unless the status is LLMC_OK; the message is in suite->error.
bool op_succeeded(op_suite *suite, llmc_status status);
bool op_is_operation(const char *name);

// ---- Tensors (tensors.c)

bool op_open_memory(op_suite *suite);
void op_close_memory(op_suite *suite);
// Zeroed host memory that lasts until the case ends.
void *op_allocate(op_suite *suite, int64_t count, size_t element_bytes);
double *op_doubles(op_suite *suite, int64_t count);

op_tensor *op_place(op_suite *suite, const char *name, llmc_dtype dtype, op_layout layout);
op_tensor *op_view(op_suite *suite, const char *name, const op_tensor *base, op_layout layout);
// Makes the tensor the end of a larger one, whose first index has `lead` more values, filled on the
// device. Calls work on the larger one, and all checks on its end.
op_tensor *op_extend(op_suite *suite, op_tensor *tensor, int64_t lead, float mean, float deviation);
void op_free_extensions(op_suite *suite);
op_layout op_matrix(int64_t rows, int64_t columns, int64_t gap, int64_t offset);
// Dense, and all NaN.
op_tensor *op_output(op_suite *suite, const char *name, llmc_dtype dtype, int64_t rows,
                     int64_t columns);
// Dense, and normal with mean 0.
op_tensor *op_input(op_suite *suite, const char *name, llmc_dtype dtype, int64_t rows,
                    int64_t columns, double deviation);
// An fp32 gradient: random if it is to be added to, else NaN.
op_tensor *op_gradient(op_suite *suite, const char *name, int64_t rows, int64_t columns,
                       bool accumulate);
// Dense, with the shape and any input values of `model`; NULL for NULL.
op_tensor *op_place_like(op_suite *suite, const op_tensor *model);
// Integers and other bytes, copied from `host` unless that is NULL.
op_tensor *op_bytes(op_suite *suite, const char *name, const void *host, size_t bytes);

op_tensor *op_randomize(op_suite *suite, op_tensor *tensor, double mean, double deviation);
// After a change to tensor->values: rounds them, and puts them in the image.
void op_store(op_suite *suite, op_tensor *tensor);
// What the tensor holds now, dense.
double *op_fetch(op_suite *suite, const op_tensor *tensor);
// A copy of its input values, or zeros for an output: where a sum starts.
double *op_initial(op_suite *suite, const op_tensor *tensor);
size_t op_row_start(const op_tensor *tensor, int64_t row);
double op_round(llmc_dtype dtype, double value);

static inline void *op_data(const op_tensor *tensor) { return tensor ? tensor->data : NULL; }

// ---- Runs (run.c)

// Sets suite->context's workspace, with guard bands. There is one for each rank.
void op_reserve_workspaces(op_suite *suite, size_t bytes, int count);
void op_reserve_layer_workspace(op_suite *suite, llmc_layer_shape shape);
void *op_workspace(const op_suite *suite, int index);
bool op_prepare_run(op_suite *suite, const char *step, int run);
void op_finish_run(op_suite *suite, int run, llmc_status status, const op_tensor *const *outputs,
                   size_t output_count);

// Makes `call` from the same state twice or more. It may change only the listed tensors (NULL
// ones are passed over), and must give equal bits each time. The image then holds its results.
#define OP_RUN(suite, step, call, ...)                                                             \
    for (int run = 0; op_prepare_run((suite), (step), run); run++) {                               \
        const op_tensor *outputs[] = {__VA_ARGS__};                                                \
        op_finish_run((suite), run, (call), outputs, sizeof outputs / sizeof(void *));             \
    }

// The same for a slot of the back end's table.
#define OP_RUN_SLOT(suite, slot, arguments, ...)                                                   \
    OP_RUN(suite, #slot, (suite)->backend->slot(&(suite)->context, arguments, &(suite)->error),    \
           __VA_ARGS__)

// ---- Comparisons (compare.c)

// An error is relative to the wanted norm, or to the largest of the floors below, which say how
// large the terms were where a sum may cancel. A single row may err four times as much.
typedef struct op_limits {
    double tolerance;         // by norm; 0 asks for equality
    double floor;             // of an element
    const double *row_floors; // [rows], of each row's norm
    double typical_share;     // of the typical row's norm; 0: 1/2, or 1e-4 with row_floors
    const bool *zeros;        // [rows, columns]: where nothing but 0 will do
    bool discrete; // a near tie may fall the other way on the CPU, so the two are not compared
} op_limits;

// Above the error of rounding to `dtype` to nearest, and below that of cutting bits off.
double op_rounding(llmc_dtype dtype);
// For an fp32 sum of products in the case's dtype.
double op_summing(const op_suite *suite, int64_t terms);

// Both pass over a NULL tensor. `shape` needs only a name, a dtype, rows and columns.
void op_compare(op_suite *suite, const op_tensor *shape, const double *got, const double *wanted,
                op_limits limits);
void op_expect(op_suite *suite, const op_tensor *tensor, const double *wanted, op_limits limits);

// ---- The lists

void op_memory_cases(op_suite *suite);
void op_fill_cases(op_suite *suite);
void op_convert_cases(op_suite *suite);
void op_copy_rows_cases(op_suite *suite);
void op_sum_cases(op_suite *suite);
void op_adamw_cases(op_suite *suite);
void op_muon_cases(op_suite *suite);
void op_embedding_cases(op_suite *suite);
void op_norm_cases(op_suite *suite);
void op_linear_cases(op_suite *suite);
void op_lora_cases(op_suite *suite);
void op_nf4_cases(op_suite *suite);
void op_fp8_linear_cases(op_suite *suite);
void op_rope_cases(op_suite *suite);
void op_attention_cases(op_suite *suite);
void op_softmax_cases(op_suite *suite);
void op_stored_loss_cases(op_suite *suite);
void op_linear_loss_cases(op_suite *suite);

#endif
