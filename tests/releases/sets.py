"""Reading the lists of releases."""

import re

_FRAMEWORKS = {
    "apache-tvm-ffi": "tvm_ffi",
    "paddlepaddle": "paddle",
    "pytorch-cpu": "torch",
    "tensorflow-cpu": "tensorflow",
    "warp-lang": "warp",
}


def pins_in(path):
    """The version of each package, or "" for any. A framework has the name that `convert` takes."""
    found = re.findall(r"^ *- ([\w-]+)(?:\[\w+\])?=*([\d.]*)$", path.read_text(), re.MULTILINE)
    return {_FRAMEWORKS.get(name, name): version for name, version in found}
