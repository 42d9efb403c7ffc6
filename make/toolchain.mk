# Finds the compilers, OpenMP, MPI, NCCL and the GPU's architecture.

comma := ,

ifneq ($(NO_OMP),1)
OPENMP := $(shell echo 'int main(void) { return 0; }' | \
    $(CC) -fopenmp -include omp.h -x c - -o /dev/null 2>/dev/null && echo -fopenmp)
endif

WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla \
    $(if $(OPENMP),,-Wno-unknown-pragmas) $(if $(filter 1,$(WERROR)),-Werror)
# llm.c's PRECISION only chooses the command line's default.
DEFINES := -D_POSIX_C_SOURCE=200809L -D_DEFAULT_SOURCE -D_FILE_OFFSET_BITS=64 \
    $(if $(filter FP32,$(PRECISION)),-DLLMC_DEFAULT_FP32)
ifneq ($(filter-out BF16 FP32,$(PRECISION)),)
$(error PRECISION=$(PRECISION): use BF16 or FP32)
endif

ALL_CFLAGS = -std=c11 -I. -fPIC -fvisibility=hidden -fno-math-errno -pthread $(OPENMP) \
    $(DEFINES) $(WARNINGS) $(CFLAGS)
HOST_LIBS = $(OPENMP) -pthread -lm -ldl

# Only their headers are needed here: MPI and NCCL are loaded when a run has several ranks.
MPICC ?= mpicc
ifeq ($(filter 1,$(NO_MULTI_GPU) $(NO_USE_MPI)),)
MPI_LINE := $(shell $(MPICC) -show 2>/dev/null)
MPI_INCLUDES := $(patsubst -I%,%,$(filter -I%,$(MPI_LINE)))
MPI_LIBRARY := $(firstword $(realpath $(foreach d,$(patsubst -L%,%,$(filter -L%,$(MPI_LINE))), \
    $(d)/libmpich.so $(d)/libmpi.so)) libmpi.so)
ifneq ($(wildcard $(addsuffix /mpi.h,$(MPI_INCLUDES))),)
MPI_CFLAGS := $(addprefix -isystem ,$(MPI_INCLUDES)) -DLLMC_MPI_LIBRARY=\"$(MPI_LIBRARY)\"
endif
endif
NCCL_FLAGS := $(if $(filter 1,$(NO_MULTI_GPU)),-DLLMC_NO_NCCL) $(if $(NCCL_HOME),-I$(NCCL_HOME)/include) \
    -DLLMC_NCCL_FOLDER=\"$(if $(NCCL_HOME),$(abspath $(NCCL_HOME))/lib/)\"

# Likewise libarchive, which is loaded to read a compressed file.
ifneq ($(NO_LIBARCHIVE),1)
ARCHIVE_CFLAGS := $(shell $(CC) $(CFLAGS) -include archive.h -include zlib.h -E -x c /dev/null >/dev/null 2>&1 && \
    echo -DLLMC_HAS_LIBARCHIVE)
endif

ifeq ($(NO_CUDA),1)
override NVCC :=
else ifeq ($(origin NVCC),undefined)
NVCC := $(firstword $(shell command -v nvcc) \
    $(wildcard $(CUDA_HOME)/bin/nvcc $(CUDA_PATH)/bin/nvcc /usr/local/cuda/bin/nvcc))
endif

# A toolkit that is merely lying there must not stop the CPU's build.
NVCC_RELEASE := $(if $(NVCC),$(shell $(NVCC) --version | sed -n 's/.*release \([0-9.]*\).*/\1/p'))
ifneq ($(filter 7.% 8.% 9.% 10.% 11.%,$(NVCC_RELEASE)),)
$(warning $(NVCC) is CUDA $(NVCC_RELEASE), and llmc needs 12.0 or later: building for the CPU alone)
override NVCC :=
endif

ifneq ($(NVCC),)
NVCC_CAPABILITIES := $(shell $(NVCC) --list-gpu-arch | sed -n 's/^compute_\([0-9]*\)$$/\1/p' | sort -n)
FOUND_CAPABILITIES := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
    tr -d . | grep -E '^([89][0-9]|[0-9]{3})$$' | sort -nu)
gpu_code = -gencode=arch=compute_$(1)$(comma)code=$(2)_$(1)

ifneq ($(GPU_COMPUTE_CAPABILITY),)
CAPABILITIES := $(GPU_COMPUTE_CAPABILITY)
else ifeq ($(FOUND_CAPABILITIES),)
# With no card here, code that runs on every supported one. Ada runs 80's, but for FP8 conversions,
# which it has in hardware.
CAPABILITIES := 80 90
$(BUILD)/llmc/cuda/fp8/cast.cu.o $(BUILD)/llmc/cuda/norm.cu.o: private GPU_CODE += $(call gpu_code,89,sm)
else ifeq ($(filter-out $(NVCC_CAPABILITIES),$(FOUND_CAPABILITIES)),)
CAPABILITIES := $(FOUND_CAPABILITIES)
else
# A card newer than the toolkit runs PTX, which the driver compiles at the first start.
CAPABILITIES := $(filter $(NVCC_CAPABILITIES),$(FOUND_CAPABILITIES)) 89
$(warning CUDA $(NVCC_RELEASE) does not know compute capability $(filter-out $(NVCC_CAPABILITIES),$(FOUND_CAPABILITIES)): building PTX for that card; a newer toolkit is faster)
endif
CAPABILITIES := $(shell printf '%s\n' $(CAPABILITIES) | sort -nu)

ifneq ($(filter 35 37 5% 6% 7%,$(CAPABILITIES)),)
$(error GPU_COMPUTE_CAPABILITY=$(GPU_COMPUTE_CAPABILITY): llmc needs 80 (A100, RTX 30) or more; NO_CUDA=1 builds for the CPU)
else ifneq ($(filter-out $(NVCC_CAPABILITIES),$(CAPABILITIES:a=)),)
$(error GPU_COMPUTE_CAPABILITY=$(GPU_COMPUTE_CAPABILITY): $(NVCC) knows only $(NVCC_CAPABILITIES); a newer card can run the code for an older one)
endif
GPU_CODE := $(foreach c,$(CAPABILITIES),$(call gpu_code,$(c),sm)) $(call gpu_code,$(lastword $(CAPABILITIES)),compute)
HOPPER_CODE := $(call gpu_code,90a,sm)
HAS_HOPPER := $(if $(filter 90 90a,$(CAPABILITIES)),1,0)

ALL_NVCCFLAGS = -std=c++17 -I. -Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra \
    $(if $(filter 1,$(WERROR)),-Werror=all-warnings -Xcompiler=-Werror) $(NVCCFLAGS)
CUDA_ROOT := $(abspath $(dir $(realpath $(shell command -v $(NVCC))))..)
CUDA_LIBRARY_FOLDERS := $(wildcard $(CUDA_ROOT)/lib64 $(CUDA_ROOT)/lib)
CUDA_LIBS := $(foreach d,$(CUDA_LIBRARY_FOLDERS),-L$(d) -Wl$(comma)-rpath$(comma)$(d)) \
    -lcublasLt -lcudart_static -lstdc++ -ldl -lrt
endif

# Objects depend on these files, which change only when the flags do.
record = @mkdir -p $(@D); echo '$(1)' | cmp -s - $@ || echo '$(1)' >$@
$(BUILD)/c.flags: FORCE
	$(call record,$(CC) $(ALL_CFLAGS))
$(BUILD)/cuda.flags: FORCE
	$(call record,$(NVCC) $(ALL_NVCCFLAGS) $(GPU_CODE))
$(BUILD)/archive.flags: FORCE
	$(call record,$(ARCHIVE_CFLAGS))
$(BUILD)/mpi.flags: FORCE
	$(call record,$(MPI_CFLAGS))
# With whether NCCL's header is there, so that installing it rebuilds the file that looks for it.
$(BUILD)/nccl.flags: FORCE
	$(call record,$(NCCL_FLAGS) $(shell $(CC) -I$(CUDA_ROOT)/include $(NCCL_FLAGS) -include nccl.h \
	    -M -MG -x c /dev/null 2>/dev/null | grep -o '[^ ]*/nccl\.h'))
