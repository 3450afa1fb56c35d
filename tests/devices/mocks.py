"""Frameworks and tensors that claim to be on a GPU."""

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged, inspect

A, B = 0xA000, 0xB000


def on_gpu(**spec):
    return Forged(**{"device": (2, 0), **spec})


class OnStreamB(db.Adapter):
    name, module, packages = "on_stream_b", "numpy", ("no_such_package",)
    devices, takes, layouts = ("cuda",), "capsule", "any"

    def current_stream(self, device):
        return B

    def wrap(self, source):
        return inspect(source)


class GpuArray(Forged):
    __module__ = "gpu_arrays"


def framework(name, **attributes):
    defaults = {"name": name, "capsule": "versioned"}
    db.register(type(name, (OnStreamB,), {**defaults, **attributes}))


def working_on(stream):
    return {"current_stream": lambda self, device: stream}
