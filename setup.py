"""Builds libllmc.so with make and puts it in the llmc_torch package.

make reads NO_CUDA, NVCC and GPU_COMPUTE_CAPABILITY from the environment, and MAX_JOBS limits it.
"""

import os
import re
import subprocess
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext


class BuildLibrary(build_ext):  # type: ignore[misc]
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, extension: Any) -> None:
        folder = "build/package"
        jobs = os.environ.get("MAX_JOBS") or os.cpu_count() or 1
        subprocess.run(["make", f"-j{jobs}", f"BUILD={folder}", f"{folder}/libllmc.so"], check=True)
        destination = Path(self.get_ext_fullpath(extension.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(f"{folder}/libllmc.so", str(destination))


class AnyPythonWheel(bdist_wheel):  # type: ignore[misc]
    """The library is loaded with ctypes, so it depends on the platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=re.findall(r'LLMC_VERSION "(.+)"', Path("llmc/llmc.h").read_text())[0],
    ext_modules=[Extension("llmc_torch.libllmc", sources=[])],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": AnyPythonWheel},
)
