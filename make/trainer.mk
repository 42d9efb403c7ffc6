# The trainer's test tools, and its slow tests.

.PHONY: test-endurance

FAULTY_CALLS := write fsync rename llmc_model_summarize_step llmc_model_decode

$(BUILD)/tests/train_with_faults: $(BUILD)/dev/tests/trainer/faults.c.o $(BUILD)/train_gpt2.c.o \
    $(BUILD)/libcli.a $(BUILD)/libllmc_cpu.a
	@mkdir -p $(@D)
	$(LINK_CPU) $(addprefix -Wl$(comma)--wrap=,$(FAULTY_CALLS))

$(BUILD)/tests/to_llm_c_folder: $(BUILD)/dev/tests/trainer/to_llm_c_folder.c.o $(BUILD)/libllmc_cpu.a
	@mkdir -p $(@D)
	$(LINK_CPU)

test-programs: $(BUILD)/tests/train_with_faults $(BUILD)/tests/to_llm_c_folder

# On a GPU: make test-endurance TRAINER=train_gpt2cu KILLS=8
KILLS ?= 200
test-endurance: $(TRAINER)
	TRAINER=$(TRAINER) KILLS=$(KILLS) dev/tests/trainer/endurance.sh
