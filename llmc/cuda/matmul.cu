#include "llmc/cuda/matmul.cuh"

#include "llmc/base/dtype.h"
#include "llmc/cuda/sizing.h"

namespace llmc {
namespace {

cudaDataType_t type_of(llmc_dtype dtype) {
    return dtype == LLMC_F32 ? CUDA_R_32F : dtype == LLMC_BF16 ? CUDA_R_16BF : CUDA_R_16F;
}

// Capped at 16, so that the algorithm, and with it the bits, do not depend on where a buffer lies.
uint32_t alignment_of(const void *data, int64_t stride, llmc_dtype dtype) {
    uintptr_t bits = reinterpret_cast<uintptr_t>(data) | stride * llmc_dtype_bytes(dtype) | 16;
    return uint32_t(bits & -bits);
}

// cuBLASLt is column-major, where the same bytes read as out^T = b^T * a^T.
class Call {
  public:
    Call(const Matmul &product, bool tf32, size_t workspace_bytes) : op(product) {
        bool fast = tf32 && op.dtype == LLMC_F32;
        note(cublasLtMatmulDescInit(
            &description, fast ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
        set(CUBLASLT_MATMUL_DESC_TRANSA, op.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
        set(CUBLASLT_MATMUL_DESC_TRANSB, op.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
        if (op.scalars) set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
        if (op.bias) {
            set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
            set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias);
        }
        cudaDataType_t a_type = type_of(op.dtype), b_type = a_type;
        if (op.fp8.a_unscale) {
            a_type = op.fp8.a_is_gradient ? CUDA_R_8F_E5M2 : CUDA_R_8F_E4M3;
            b_type = CUDA_R_8F_E4M3;
            set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, op.fp8.b_unscale);
            set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, op.fp8.a_unscale);
            // Fast accumulation truncates, which shrinks a long sum whose terms share a sign. The
            // backward pass has the longest sums, so only the forward pass uses it.
            set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t(!op.fp8.a_is_gradient));
        }
        lay_out(&first, op.b, op.k, op.n, b_type);
        lay_out(&second, op.a, op.m, op.k, a_type);
        lay_out(&out, {op.out, op.out_stride}, op.m, op.n, type_of(op.out_dtype));

        uint32_t out_alignment = alignment_of(op.out, op.out_stride, op.out_dtype);
        note(cublasLtMatmulPreferenceInit(&preference));
        prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(workspace_bytes));
        prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
               uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
               alignment_of(op.b.data, op.b.stride, op.dtype));
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
               alignment_of(op.a.data, op.a.stride, op.dtype));
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out_alignment);
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out_alignment);
    }

    cublasStatus_t run(cublasLtHandle_t cublas, void *workspace, cudaStream_t stream) {
        if (status != CUBLAS_STATUS_SUCCESS) return status;
        cublasLtMatmulHeuristicResult_t best;
        int found = 0;
        note(cublasLtMatmulAlgoGetHeuristic(cublas, &description, &first, &second, &out, &out,
                                            &preference, 1, &best, &found));
        if (found == 0) note(CUBLAS_STATUS_NOT_SUPPORTED);
        if (status != CUBLAS_STATUS_SUCCESS) return status;

        const float on_host[] = {op.alpha, op.beta, 1};
        const float *scalars = op.scalars ? op.scalars : on_host;
        return cublasLtMatmul(cublas, &description, scalars, op.b.data, &first, op.a.data, &second,
                              scalars + 1 + op.accumulate, op.addend ? op.addend : op.out, &out,
                              op.out, &out, &best.algo, workspace, best.workspaceSize, stream);
    }

  private:
    void note(cublasStatus_t result) {
        if (status == CUBLAS_STATUS_SUCCESS) status = result;
    }
    template <typename Value>
    void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
        note(cublasLtMatmulDescSetAttribute(&description, attribute, &value, sizeof value));
    }
    template <typename Value>
    void prefer(cublasLtMatmulPreferenceAttributes_t attribute, Value value) {
        note(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value));
    }
    void lay_out(cublasLtMatrixLayout_t layout, Operand operand, int64_t rows, int64_t columns,
                 cudaDataType_t type) {
        note(cublasLtMatrixLayoutInit(layout, type, operand.transposed ? rows : columns,
                                      operand.transposed ? columns : rows, operand.stride));
        if (op.batch == 1) return;
        int64_t elements = rows * columns;
        note(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &op.batch,
                                              sizeof op.batch));
        note(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                              &elements, sizeof elements));
    }

    const Matmul &op;
    cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
    cublasLtMatmulDescOpaque_t description;
    cublasLtMatrixLayoutOpaque_t first, second, out;
    cublasLtMatmulPreferenceOpaque_t preference;
};

} // namespace

llmc_status matmul(const llmc_context *context, const Matmul &op, llmc_error *error) {
    if (op.m == 0 || op.n == 0 || (op.k == 0 && op.accumulate)) return LLMC_OK;
    const Device &device = device_of(context);
    size_t workspace_bytes =
        size_t(llmc_min(int64_t(context->workspace_bytes), LLMC_MATMUL_WORKSPACE));
    cublasStatus_t status = Call(op, device.tf32, workspace_bytes)
                                .run(device.cublas, context->workspace, stream_of(context));
    if (status == CUBLAS_STATUS_SUCCESS) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE,
                     "cuBLASLt failed on a %lld x %lld x %lld %s product: %s", (long long)op.m,
                     (long long)op.n, (long long)op.k, llmc_dtype_name(op.dtype),
                     cublasLtGetStatusString(status));
}

} // namespace llmc
