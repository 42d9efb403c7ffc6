import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

from llmc_torch import _abi

ROOT = Path(__file__).resolve().parents[2]
STRUCTS = {
    "llmc" + re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), name): struct
    for name, struct in vars(_abi).items()
    if isinstance(struct, type)
    and issubclass(struct, ctypes.Structure)
    and struct not in (ctypes.Structure, _abi.Sized)
}
C_TYPES = {ctypes.c_float: "float", ctypes.c_bool: "bool", ctypes.c_int64: "int64_t"}


def layout_conditions():
    for name, struct in STRUCTS.items():
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
        for field, kind in struct._fields_:
            member = f"(({name} *)0)->{field}"
            yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
            yield f"sizeof({member}) == {ctypes.sizeof(kind)}"
            if kind in C_TYPES:
                yield f"_Generic({member}, {C_TYPES[kind]}: 1, default: 0)"
    for name, value in zip(("F32", "BF16", "F16"), _abi.DTYPES.values(), strict=True):
        yield f"LLMC_{name} == {value}"
    for prefix, table in (("REDUCTION", _abi.REDUCTIONS), ("HEAD", _abi.MODES)):
        yield from (f"LLMC_{prefix}_{name.upper()} == {value}" for name, value in table.items())
    yield f"LLMC_SAVED_ROW_BYTES == {_abi.SAVED_ROW_BYTES}"


def test_layouts_equal_the_header():
    assert "llmc_linear_logits" in STRUCTS
    checks = "".join(f'_Static_assert({c}, "{c}");\n' for c in layout_conditions())
    command = [os.environ.get("CC", "cc"), "-std=c11", f"-I{ROOT}", "-fsyntax-only", "-xc", "-"]
    subprocess.run(command, input=f'#include "llmc/ops.h"\n{checks}', text=True, check=True)


def test_a_missing_library_is_named(tmp_path):
    script = "import llmc_torch, torch; llmc_torch.scaled_masked_softmax(torch.ones(2))"
    environment = {**os.environ, "LLMC_LIBRARY": str(tmp_path / "absent.so")}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert re.search(rb"cannot load its library.*absent\.so.*LLMC_LIBRARY", result.stderr)
