# The two files that see MPI and NCCL, and the tests of many ranks.

.PHONY: test-dist

$(BUILD)/llmc/parallel/mpi.c.o $(BUILD)/llmc/cuda/collectives.cu.o: $(BUILD)/ranks.flags
$(BUILD)/llmc/parallel/mpi.c.o: private ALL_CFLAGS += $(MPI_CFLAGS)
$(BUILD)/llmc/cuda/collectives.cu.o: private ALL_NVCCFLAGS += $(NCCL_FLAGS)

# As two NCCL ranks on one GPU: make test-dist TRAINER=train_gpt2cu
test-dist: $(TRAINER) $(BUILD)/tests/train_with_faults
	@BUILD=$(BUILD) TRAINER=$(TRAINER) HAS_MPI=$(if $(MPI_CFLAGS),1,0) dev/tests/run.sh dev/tests/dist/ranks.sh
