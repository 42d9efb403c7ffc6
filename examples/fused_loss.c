// The fused loss on the caller's own buffers: gradient descent on a head alone, whose logits are
// never held whole.
#include <llmc/ops.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 256, WIDTH = 64, VOCABULARY = 4096, STEPS = 5 };

static llmc_error error;

static void check(llmc_status status) {
    if (status == LLMC_OK) return;
    fprintf(stderr, "fused_loss: %s\n", error.message);
    exit(1);
}

// With CUDA code of your own, use its buffers, and set the context's stream.
static void *on_device(const llmc_context *context, const void *values, size_t bytes) {
    void *memory;
    check(llmc_device_allocate(context->device, bytes, &memory, &error));
    if (values) check(llmc_upload(context, memory, values, bytes, &error));
    return memory;
}

int main(void) {
    static float x[ROWS * WIDTH], weight[VOCABULARY * WIDTH], dweight[VOCABULARY * WIDTH];
    int64_t labels[ROWS];
    for (uint32_t i = 0; i < ROWS * WIDTH; i++) x[i] = (float)(i * i % 251) / 125 - 1;
    for (int row = 0; row < ROWS; row++) labels[row] = row % 8 ? row * 13 : LLMC_IGNORE_INDEX;

    llmc_context context = {.size = sizeof context};
    if (llmc_cuda_open(NULL, &context.device, NULL) != LLMC_OK) {
        check(llmc_cpu_open(NULL, &context.device, &error));
    }
    void *device_x = on_device(&context, x, sizeof x);
    void *device_labels = on_device(&context, labels, sizeof labels);
    void *device_weight = on_device(&context, NULL, sizeof weight);
    llmc_linear_logits logits = {.size = sizeof logits,
                                 .dtype = LLMC_F32,
                                 .vocabulary = VOCABULARY,
                                 .width = WIDTH,
                                 .x = device_x,
                                 .weight = device_weight,
                                 .dweight = on_device(&context, NULL, sizeof dweight)};
    llmc_loss loss = {.size = sizeof loss,
                      .rows = ROWS,
                      .labels = device_labels,
                      .loss = on_device(&context, NULL, sizeof(float))};
    check(llmc_linear_cross_entropy_workspace(context.device, &logits, &loss,
                                              &context.workspace_bytes, &error));
    context.workspace = on_device(&context, NULL, context.workspace_bytes);

    for (int step = 0; step < STEPS; step++) {
        float mean;
        check(llmc_upload(&context, device_weight, weight, sizeof weight, &error));
        check(llmc_linear_cross_entropy(&context, &logits, &loss, &error));
        check(llmc_synchronize(&context, &error)); // reports a label that is out of range
        check(llmc_download(&context, &mean, loss.loss, sizeof mean, &error));
        check(llmc_download(&context, dweight, logits.dweight, sizeof dweight, &error));
        for (int i = 0; i < VOCABULARY * WIDTH; i++) weight[i] -= 20 * dweight[i];
        printf("loss %.4f\n", mean); // at first log(VOCABULARY), since the weights are zero
    }

    void *buffers[] = {device_x,       device_labels, device_weight,
                       logits.dweight, loss.loss,     context.workspace};
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) {
        llmc_device_free(context.device, buffers[i]);
    }
    llmc_device_close(context.device);
    return 0;
}
