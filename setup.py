"""Build the Cython kernels; everything else is declared in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

CHECKED = os.environ.get("PYBERNSTOP_BOUNDS_CHECKS") == "1"

# Nothing reads errno or the floating-point flags, and keeping them stops loops from vectorising.
FLAGS = ["-O3", "-g0", "-fno-math-errno", "-fno-trapping-math"]
# gcc's unroll-and-jam turns sums held in registers back into scalar loops; clang ignores this.
FLAGS += ["--param=unroll-jam-max-unroll=0"]
# Without fused multiply-adds every vector width gives the same bits. The learned prior's network is
# little else, and needs them for its speed.
FUSED = "network"
# Windows is built by the clang in the ziglang package, because MSVC has no vector types and cannot
# compile a function for several widths. Without a target, Zig would build for this processor only.
ZIG = [sys.executable, "-m", "ziglang"]
# For each platform: Zig's name for it, and that of its tool for import libraries.
ZIG_TARGETS = {
    "win-amd64": ("x86_64-windows-gnu", "i386:x86-64"),
    "win-arm64": ("aarch64-windows-gnu", "arm64"),
}


class BuildKernels(build_ext):
    """Compile with Zig on Windows, and leave a copy in the checkout."""

    def build_extension(self, extension: Extension) -> None:
        if sys.platform != "win32":
            super().build_extension(extension)
            return
        if self.plat_name not in ZIG_TARGETS:
            raise PlatformError(f"pybernstop needs a 64-bit Python, but this is {self.plat_name}")
        target, machine = ZIG_TARGETS[self.plat_name]
        module = Path(self.get_ext_fullpath(extension.name))
        scratch = Path(self.build_temp, extension.name)
        for folder in (module.parent, scratch):
            folder.mkdir(parents=True, exist_ok=True)
        memory = scratch / "memory.lib"
        command = [*ZIG, "dlltool", "-m", machine, "-d", "src/windows_memory.def", "-l", memory]
        subprocess.run(command, check=True)
        command = [*ZIG, "cc", "-target", target, "-shared", "-s", *extension.extra_compile_args]
        command += [f"-D{name}={value}" for name, value in extension.define_macros]
        command += [f"-I{folder}" for folder in self.include_dirs]
        command += [*extension.sources, "src/cpu_features.c", memory]
        command += [Path(sys.base_prefix, "libs", "python3.lib"), "-o", module]
        # Nothing links against a kernel, so its import library stays out of the wheel.
        command += [f"-Wl,--out-implib,{scratch / 'kernel.lib'}"]
        subprocess.run(command, check=True)

    def run(self) -> None:
        super().run()
        # Run from the checkout, Python finds ./pybernstop before the installed package.
        self.copy_extensions_to_source()


kernels = [
    Extension(
        f"pybernstop._kernels.{source.stem}",
        [source.as_posix()],
        # Cython's own CYTHON_INLINE has an attribute that clang refuses on cloned functions.
        define_macros=[("Py_LIMITED_API", "0x030B0000"), ("CYTHON_INLINE", "inline")],
        extra_compile_args=[*FLAGS, f"-ffp-contract={'fast' if source.stem == FUSED else 'off'}"],
        libraries=["m"],
        py_limited_api=True,
    )
    for source in sorted(Path("src").glob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        kernels,
        build_dir="build/checked" if CHECKED else "build/unchecked",
        include_path=["src"],
        compiler_directives={
            "language_level": 3,
            "boundscheck": CHECKED,
            "initializedcheck": CHECKED,
            "wraparound": False,
            "cdivision": True,
        },
    ),
    cmdclass={"build_ext": BuildKernels},
    options={
        "bdist_wheel": {"py_limited_api": "cp311"},
        "build_ext": {"parallel": os.cpu_count(), "force": True},
    },
)
