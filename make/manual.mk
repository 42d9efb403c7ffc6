# make test-docs: the manual's commands. make test-report: the HTML page and the event files, which
# needs Chromium, and pytest and tensorboard in PYTHON.

.PHONY: test-docs test-report

test-docs: bin/llmc $(BUILD)/libllmc.a $(BUILD)/libllmc.so
	@dev/tests/run.sh dev/manual/run.sh

test-report: bin/llmc
	SCREENSHOTS=$(abspath $(BUILD)/screenshots) $(PYTHON) -m pytest -q -rs dev/report
