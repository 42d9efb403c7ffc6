# make test-neon: the CPU's kernels and operations, built for 64-bit Arm and run in an emulator.
# Needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.

NEON_TESTS := $(addprefix $(BUILD)/aarch64/tests/,test_cpu_kernels test_cpu_threads)

.PHONY: test-neon
test-neon:
	$(MAKE) BUILD=$(BUILD)/aarch64 CC=aarch64-linux-gnu-gcc AR=aarch64-linux-gnu-ar NO_CUDA=1 $(NEON_TESTS)
	for test in $(NEON_TESTS); do qemu-aarch64 -L /usr/aarch64-linux-gnu $$test || exit 1; done
