# make test-neon: the CPU's kernels, built for 64-bit Arm and run in an emulator.
# Needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.

NEON_TEST := $(BUILD)/aarch64/test_cpu_kernels
NEON_SOURCES := dev/tests/test_cpu_kernels.c $(wildcard llmc/cpu/*.c) llmc/base/error.c \
    llmc/api/device.c llmc/api/checks.c

.PHONY: test-neon
test-neon:
	@mkdir -p $(dir $(NEON_TEST))
	aarch64-linux-gnu-gcc $(ALL_CFLAGS) $(NEON_SOURCES) $(HOST_LIBS) -o $(NEON_TEST)
	qemu-aarch64 -L /usr/aarch64-linux-gnu $(NEON_TEST)
