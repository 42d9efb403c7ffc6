"""The judging of several batches together."""

import pytest

import pooled
from programs import ROOT, run


def table(fp32, bf16, tensor="gradient.final_norm.weight"):
    return f"title\n  error / limit     Hopper fp32     Hopper bf16\n  {tensor}  {fp32}  {bf16}\n"


def verdicts(*tables):
    return [measure.passes for measure in pooled.read(tables)]


FINE = "1.0e-06 / 5.0e-04"


def test_autocast_limits_hold_for_root_mean_squares():
    unlucky = table(FINE, "1.2e-03 > 9.0e-04")
    assert verdicts(unlucky, table(FINE, "5.0e-04 / 1.5e-03")) == [True, True]
    assert verdicts(unlucky, table(FINE, "1.4e-03 / 1.5e-03")) == [True, False]


def test_other_limits_hold_for_every_batch():
    assert verdicts(table("5.1e-04 > 5.0e-04", FINE), table(FINE, FINE)) == [False, True]
    activations = [table(FINE, cell, "activation.x") for cell in ("4.1e-02 > 4.0e-02", FINE)]
    assert verdicts(*activations) == [True, False]


@pytest.mark.parametrize("error", ["nan", "-nan", "inf"])
def test_a_batch_with_no_finite_error_fails(error):
    tables = table(FINE, f"{error:>7} > 9.0e-04"), table(FINE, FINE)
    assert verdicts(*tables) == [True, False]
    assert list(pooled.describe("t", pooled.read(tables)))[-1].startswith("FAIL t, Hopper bf16")


def test_a_run_that_printed_no_table_is_an_error():
    with pytest.raises(ValueError, match="no table"):
        pooled.read(["llmc: out of memory"])


def test_reads_every_row_that_the_program_prints():
    output = run("test_gpt2", "--verbose", ROOT / "dev/reference/checkpoints/llama")
    measures = pooled.read([output])
    assert len(measures) == output.count(" / ") - 1 > 50
    assert all(measure.run == "CPU fp32" and measure.passes for measure in measures)
