// The command line of test_gpt2 and test_gpt2cu.
#include "dev/parity/checks.h"

static const llmc_option FLAGS[] = {
    {NULL, "--only", LLMC_CHOICE(parity_flags, part, "all|references|options|operations|cpu|fp8"),
     "all", "one part alone"},
    {NULL, "--precision", LLMC_CHOICE(parity_flags, precision, "all|fp32|bf16"), "all",
     "of the models; bf16 needs a GPU"},
    {NULL, "--kernels", LLMC_CHOICE(parity_flags, kernels, "all|best|portable"), "all",
     "on Hopper, its own kernels or the portable ones"},
    {NULL, "--verbose", LLMC_SWITCH(parity_flags, verbose), NULL, "a row for every layer and step"},
    {"-r", "--recompute", LLMC_INTEGER(parity_flags, recompute, 0, 3), "0",
     "above 0, activations are not compared"},
    {"-w", "--master-weights", LLMC_BOOLEAN(parity_flags, master_weights), "1", "as in training"},
    {"-ge", "--gelu-fusion", LLMC_INTEGER(parity_flags, gelu_fusion, 0, 2), "0",
     "llm.c's; no effect"},
    {0},
};

static const llmc_syntax SYNTAX = {
    .summary = "Checks activations, losses, gradients and optimizer steps. The parts:\n"
               "  references  the small checkpoints in dev/reference/, and llm.c's gpt2_124M.bin\n"
               "              if it is in the current folder with gpt2_124M_debug_state.bin\n"
               "  options     recomputation, heads and micro-batches against each other\n"
               "  operations  each operation against float64 and the CPU (by default, on a GPU)\n"
               "  cpu         GPT-2 124M, or MODEL, against the CPU (likewise)\n"
               "  fp8         small random models in FP8 against the CPU (likewise)\n"
               "Given a MODEL, it checks that against REFERENCE: an llm.c debug state, or a file\n"
               "from dev/reference/make_reference.py, by default MODEL/reference.safetensors.",
    .groups = {{"Flags", FLAGS, 0}},
    .most_operands = 2,
};

llmc_arguments parity_parse(bool is_gpu, int argc, char **argv, parity_flags *flags) {
    llmc_syntax syntax = SYNTAX;
    syntax.usage = is_gpu ? "test_gpt2cu [FLAGS] [MODEL [REFERENCE]]"
                          : "test_gpt2 [FLAGS] [MODEL [REFERENCE]]";
    llmc_arguments arguments = llmc_parse_arguments(&syntax, argc, argv, flags);
    if (arguments.finished) return arguments;
    if (arguments.operand_count > 0) flags->model = arguments.operands[0];
    if (arguments.operand_count > 1) flags->reference = arguments.operands[1];
    return arguments;
}
