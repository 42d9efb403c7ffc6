// The host as a device: its memory, its kernels and the table of operations.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "llmc/cpu/cpu.h"

#define HUGE_PAGE_BYTES (2 * LLMC_MIB)

// The number after `prefix` on the first line that has one; UINT64_MAX if none does.
static uint64_t read_figure(const char *path, const char *prefix, uint64_t unit) {
    FILE *file = fopen(path, "r");
    if (!file) return UINT64_MAX;
    uint64_t figure = UINT64_MAX;
    char line[256];
    while (figure == UINT64_MAX && fgets(line, sizeof line, file)) {
        if (strncmp(line, prefix, strlen(prefix)) != 0) continue;
        char *digits = line + strlen(prefix), *end;
        uint64_t number = strtoull(digits, &end, 10);
        if (end != digits) figure = number * unit;
    }
    fclose(file);
    return figure;
}

// A container may be allowed less than the machine has.
static uint64_t total_bytes(void) {
    uint64_t installed = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t allowed = read_figure("/sys/fs/cgroup/memory.max", "", 1);
    return allowed < installed ? allowed : installed;
}

uint64_t llmc_host_available_bytes(void) {
    uint64_t available = read_figure("/proc/meminfo", "MemAvailable:", 1024), total = total_bytes();
    return available < total ? available : total;
}

static llmc_status free_bytes(llmc_device *device, uint64_t *bytes, llmc_error *error) {
    (void)device, (void)error;
    *bytes = llmc_host_available_bytes();
    return LLMC_OK;
}

static llmc_status allocate(llmc_device *device, size_t bytes, void **memory, llmc_error *error) {
    (void)device;
    bool large = bytes >= HUGE_PAGE_BYTES;
    if (bytes > PTRDIFF_MAX ||
        posix_memalign(memory, large ? HUGE_PAGE_BYTES : LLMC_ALIGNMENT, bytes ? bytes : 1) != 0) {
        *memory = NULL;
        return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "cannot allocate %zu bytes of host memory",
                         bytes);
    }
#ifdef MADV_HUGEPAGE
    // Only advice: a matrix read down its columns touches a small page for every row.
    if (large) madvise(*memory, bytes, MADV_HUGEPAGE);
#endif
    return LLMC_OK;
}

static void release(llmc_device *device, void *memory) {
    (void)device;
    free(memory);
}

static llmc_status copy(const llmc_context *context, void *to, const void *from, size_t bytes,
                        llmc_error *error) {
    (void)context, (void)error;
    if (bytes) memmove(to, from, bytes);
    return LLMC_OK;
}

static llmc_status set_bytes(const llmc_context *context, void *to, int value, size_t bytes,
                             llmc_error *error) {
    (void)context, (void)error;
#pragma omp parallel for if (bytes > LLMC_MIB)
    for (size_t first = 0; first < bytes; first += LLMC_MIB) {
        memset((char *)to + first, value, bytes - first < LLMC_MIB ? bytes - first : LLMC_MIB);
    }
    return LLMC_OK;
}

// Operations finish, and report their errors, before they return.
static llmc_status synchronize(const llmc_context *context, llmc_error *error) {
    (void)context, (void)error;
    return LLMC_OK;
}

static llmc_status check(llmc_device *device, llmc_error *error) {
    (void)device, (void)error;
    return LLMC_OK;
}

static llmc_status set_mark(const llmc_context *context, llmc_mark *mark, llmc_error *error) {
    (void)context, (void)error;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    mark->seconds = (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
    return LLMC_OK;
}

static llmc_status seconds_between(const llmc_context *context, const llmc_mark *from,
                                   const llmc_mark *to, double *seconds, llmc_error *error) {
    (void)context, (void)error;
    *seconds = to->seconds - from->seconds;
    return LLMC_OK;
}

static void close_device(llmc_device *device) { free(device); }

static const llmc_backend backend = {
    .close = close_device,
    .free_bytes = free_bytes,
    .check = check,
    .allocate = allocate,
    .free = release,
    .allocate_host = allocate,
    .free_host = release,
    .upload = copy,
    .download = copy,
    .set_bytes = set_bytes,
    .synchronize = synchronize,
    .fill = llmc_cpu_fill,
    .convert = llmc_cpu_convert,
    .nf4_quantize = llmc_cpu_nf4_quantize,
    .nf4_dequantize = llmc_cpu_nf4_dequantize,
    .copy_rows = llmc_cpu_copy_rows,
    .sum = llmc_cpu_sum,
    .adamw = llmc_cpu_adamw,
    .muon = llmc_cpu_muon,
    .embedding_forward = llmc_cpu_embedding_forward,
    .embedding_backward = llmc_cpu_embedding_backward,
    .norm_forward = llmc_cpu_norm_forward,
    .norm_backward = llmc_cpu_norm_backward,
    .linear_forward = llmc_cpu_linear_forward,
    .linear_backward = llmc_cpu_linear_backward,
    .rope_forward = llmc_cpu_rope_forward,
    .rope_backward = llmc_cpu_rope_backward,
    .attention_forward = llmc_cpu_attention_forward,
    .attention_backward = llmc_cpu_attention_backward,
    .softmax_forward = llmc_cpu_softmax_forward,
    .softmax_backward = llmc_cpu_softmax_backward,
    .cross_entropy = llmc_cpu_cross_entropy,
    .linear_cross_entropy = llmc_cpu_linear_cross_entropy,
    .set_mark = set_mark,
    .seconds_between = seconds_between,
};

const llmc_sizing llmc_cpu_sizing = {
    .layers = llmc_cpu_rope_bytes, // no other layer uses the workspace
    .attention = llmc_cpu_attention_bytes,
    .cross_entropy = llmc_cpu_cross_entropy_bytes,
    .linear_cross_entropy = llmc_cpu_linear_cross_entropy_bytes,
};

// The fastest set that the processor has, unless LLMC_CPU_KERNELS names another.
static llmc_status choose_kernels(const llmc_cpu_kernels **kernels, llmc_error *error) {
    const llmc_cpu_kernels *const sets[] = {llmc_avx512_kernels(), llmc_avx2_kernels(),
                                            llmc_neon_kernels(), llmc_plain_kernels()};
    const char *wanted = getenv("LLMC_CPU_KERNELS");
    char names[64] = "";
    for (size_t i = 0; i < LLMC_COUNT(sets); i++) {
        if (!sets[i]) continue;
        *kernels = sets[i];
        if (!wanted || !*wanted || strcmp(wanted, sets[i]->name) == 0) return LLMC_OK;
        size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, "%s%s", used ? ", " : "", sets[i]->name);
    }
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE,
                     "LLMC_CPU_KERNELS is \"%s\", but this processor runs only: %s", wanted, names);
}

llmc_status llmc_cpu_open(const llmc_device_options *options, llmc_device **device,
                          llmc_error *error) {
    LLMC_REQUIRE(device, error, "device is NULL");
    *device = NULL;
    llmc_device_options gpu_options; // checked, though none of them bears on a CPU
    LLMC_TRY(LLMC_IMPORT(&gpu_options, options, error));
    const llmc_cpu_kernels *kernels;
    LLMC_TRY(choose_kernels(&kernels, error));
    llmc_cpu_device *cpu = calloc(1, sizeof *cpu);
    if (!cpu) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "cannot allocate a device");
    cpu->kernels = kernels;
    cpu->base.backend = &backend;
    llmc_device_info *info = &cpu->base.info;
    info->size = sizeof *info;
    info->kind = LLMC_DEVICE_CPU;
    info->processors = llmc_cpu_threads();
    info->total_bytes = total_bytes();
    snprintf(info->name, sizeof info->name, "CPU (%s)", kernels->name);
    *device = &cpu->base;
    return free_bytes(*device, &info->free_bytes, error);
}
