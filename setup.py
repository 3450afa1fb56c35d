"""What pyproject.toml cannot say: the C extensions, and where the headers go in the wheel."""

import os
import sys
from pathlib import Path

import numpy
from setuptools import Extension, find_packages, setup


def files(folder: str, pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path(folder).rglob(pattern))


strict = os.environ.get("DLPACK_BRIDGE_WERROR") == "1"
if sys.platform == "win32":
    flags = ["/std:c11", "/experimental:c11atomics", *(["/WX"] if strict else [])]
else:
    flags = ["-std=gnu11", "-O3", "-fvisibility=hidden", "-Wall", "-Wextra"]
    flags += ["-fno-plt", "-flto=auto"] if sys.platform == "linux" else []
    flags += ["-Werror"] if strict else []


def extension(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=files(folder, "*.c"),
        depends=files(folder, "*.h") + files("include", "*.h"),
        include_dirs=["include", numpy.get_include()],
        extra_compile_args=flags,
        extra_link_args=[] if sys.platform == "win32" else flags,
    )


setup(
    packages=[*find_packages(include=["dlpack_bridge*"]), "dlpack_bridge.include"],
    package_dir={"dlpack_bridge.include": "include"},
    package_data={
        "dlpack_bridge": ["py.typed", "*.pxd", "cmake/*.cmake"],
        "dlpack_bridge.include": ["dlpack_bridge/*.h", "dlpack_bridge/*.hpp"],
        "": ["*.pyi"],
    },
    include_package_data=False,
    ext_modules=[
        extension("dlpack_bridge._core", "dlpack_bridge/_native"),
        extension("dlpack_bridge.conformance._probe", "dlpack_bridge/conformance"),
    ],
)
