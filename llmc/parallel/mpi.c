// Collectives on the host, by MPI.
#include "llmc/base/error.h"
#include "llmc/parallel/transport.h"

#ifndef LLMC_MPI_LIBRARY

llmc_status llmc_mpi_open(const llmc_group_options *options, llmc_transport **opened,
                          llmc_error *error) {
    (void)options, (void)opened;
    return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                     "this build of llmc has no MPI: install it and build again, or rendezvous by "
                     "TCP (-ps) or in a folder (-pf). To run alone, give -pn 1");
}

#else

#include <limits.h>
#include <mpi.h>
#include <stdlib.h>

// clang-format off
#define FUNCTIONS(X) X(Initialized) X(Finalized) X(Init_thread) X(Finalize) X(Comm_rank) \
    X(Comm_size) X(Allreduce) X(Reduce) X(Bcast) X(Allgather)
// clang-format on
#define DECLARE(name) __typeof__(MPI_##name) *(name);
#define LOOK_UP(name) {"MPI_" #name, (void *)&mpi->name},

typedef struct mpi_transport {
    llmc_transport base;
    FUNCTIONS(DECLARE)
    MPI_Comm world;
    MPI_Datatype floats, bytes;
    MPI_Op sum;
    bool started_here;
} mpi_transport;

// Open MPI's handles are addresses in its library; MPICH's and its relatives' are numbers.
static llmc_status load(mpi_transport *mpi, llmc_error *error) {
#ifdef OPEN_MPI
    const char *const names[] = {"libmpi.so.40", LLMC_MPI_LIBRARY, NULL};
    const llmc_symbol symbols[] = {{"ompi_mpi_comm_world", (void *)&mpi->world},
                                   {"ompi_mpi_float", (void *)&mpi->floats},
                                   {"ompi_mpi_byte", (void *)&mpi->bytes},
                                   {"ompi_mpi_op_sum", (void *)&mpi->sum},
                                   FUNCTIONS(LOOK_UP){0}};
#else
    const char *const names[] = {LLMC_MPI_LIBRARY, "libmpich.so.12", "libmpi.so.12", NULL};
    const llmc_symbol symbols[] = {FUNCTIONS(LOOK_UP){0}};
    mpi->world = MPI_COMM_WORLD;
    mpi->floats = MPI_FLOAT;
    mpi->bytes = MPI_BYTE;
    mpi->sum = MPI_SUM;
#endif
    return llmc_load_library("LLMC_MPI_LIBRARY", names, symbols, error);
}

static llmc_status check(int code, llmc_error *error) {
    if (code == MPI_SUCCESS) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "MPI failed with code %d", code);
}

// NOLINTBEGIN(performance-no-int-to-ptr): MPI_IN_PLACE
static int reduce(const mpi_transport *mpi, float *data, int count, int root) {
    bool is_root = root == mpi->base.rank;
    return mpi->Reduce(is_root ? MPI_IN_PLACE : data, is_root ? data : NULL, count, mpi->floats,
                       mpi->sum, root, mpi->world);
}

// MPI_Reduce_scatter in place would put each rank's result in the first chunk, not in its own.
static int reduce_scatter(const mpi_transport *mpi, float *data, int count) {
    int code = MPI_SUCCESS;
    for (int root = 0; code == MPI_SUCCESS && root < mpi->base.ranks; root++) {
        code = reduce(mpi, data + (int64_t)root * count, count, root);
    }
    return code;
}

static int call(const mpi_transport *mpi, const llmc_collective *op, int count, MPI_Datatype type) {
    void *data = op->data;
    switch (op->kind) {
    case LLMC_ALL_REDUCE:
        return mpi->Allreduce(MPI_IN_PLACE, data, count, type, mpi->sum, mpi->world);
    case LLMC_REDUCE: return reduce(mpi, data, count, op->root);
    case LLMC_BROADCAST: return mpi->Bcast(data, count, type, op->root, mpi->world);
    case LLMC_REDUCE_SCATTER: return reduce_scatter(mpi, data, count);
    default: return mpi->Allgather(MPI_IN_PLACE, 0, type, data, count, type, mpi->world);
    }
}
// NOLINTEND(performance-no-int-to-ptr)

static llmc_status start(llmc_transport *transport, const llmc_collective *op, void *stream,
                         llmc_error *error) {
    (void)stream;
    const mpi_transport *mpi = (mpi_transport *)transport;
    bool floats = op->element_bytes == sizeof(float);
    int64_t count = floats ? op->count : op->count * (int64_t)op->element_bytes;
    if (count > INT_MAX) {
        return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "MPI cannot send %lld elements at once",
                         (long long)count);
    }
    return check(call(mpi, op, (int)count, floats ? mpi->floats : mpi->bytes), error);
}

static void close_mpi(llmc_transport *transport, bool together) {
    mpi_transport *mpi = (mpi_transport *)transport;
    if (together && mpi->started_here) mpi->Finalize();
    free(mpi);
}

static llmc_status start_mpi(mpi_transport *mpi, llmc_error *error) {
    int started, ended, threading;
    LLMC_TRY(check(mpi->Finalized(&ended), error));
    LLMC_REQUIRE(!ended, error, "MPI has ended in this process: start it before the first group");
    LLMC_TRY(check(mpi->Initialized(&started), error));
    mpi->started_here = !started;
    if (started) return LLMC_OK;
    return check(mpi->Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &threading), error);
}

llmc_status llmc_mpi_open(const llmc_group_options *options, llmc_transport **opened,
                          llmc_error *error) {
    mpi_transport *mpi = calloc(1, sizeof *mpi);
    if (!mpi) return LLMC_NO_MEMORY(error);
    mpi->base = (llmc_transport){options->rank, options->ranks, start, .close = close_mpi};
    *opened = &mpi->base;
    LLMC_TRY(load(mpi, error));
    LLMC_TRY(start_mpi(mpi, error));
    int rank, ranks;
    LLMC_TRY(check(mpi->Comm_rank(mpi->world, &rank), error));
    LLMC_TRY(check(mpi->Comm_size(mpi->world, &ranks), error));
    if (rank == options->rank && ranks == options->ranks) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE,
                     "MPI calls this process rank %d of %d, not %d of %d: launch it with this "
                     "MPI's own mpirun, or rendezvous by TCP (-ps) or in a folder (-pf). To run "
                     "alone, give -pn 1",
                     rank, ranks, (int)options->rank, (int)options->ranks);
}

#endif
