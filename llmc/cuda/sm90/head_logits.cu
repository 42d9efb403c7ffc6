// fp32 logits of the counted rows, for the options that need the row kernel.
#include "llmc/cuda/sm90/head.cuh"

namespace llmc::sm90 {

llmc_status head_logits(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    Gemm<Major::K, Major::K, 256, StoreSums> product = {};
    LLMC_TRY(set_logit_inputs(product, head, chunk, columns, error));
    LLMC_TRY(make_store_map(&head.context, &product.out.map, LLMC_F32, head.plan.tile, chunk.rows,
                            columns.count, head.plan.tile_columns, error));
    return launch_gemms(&head.context, error, "the head's logits", nullptr, product);
}

} // namespace llmc::sm90
