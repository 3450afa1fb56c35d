"""Hand an image from framework to framework: python examples/demo.py [IMAGE]"""

import argparse
import importlib
import importlib.util
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import dlpack_bridge as db

OWN_CALLS = {"numpy": "numpy", "jax": "jax.numpy", "torch": "torch"}


def microseconds(call: Callable[[], object]) -> str:
    try:
        call()
    except Exception as error:
        return f"fails ({type(error).__name__})"
    return f"{min(timeit.repeat(call, number=20, repeat=15)) / 20 * 1e6:.2f} us"


def hop(title: str, x: Any, to: str, **keywords: Any) -> Any:
    plan, result = db.explain(x, to, **keywords), db.convert(x, to, **keywords)
    # JAX's from_dlpack would share memory that can change, so asarray is its safe call.
    name = "asarray" if to == "jax" and plan.action == "copy" else "from_dlpack"
    own_call = getattr(importlib.import_module(OWN_CALLS[to]), name)
    means = [round(float(channel.mean()), 1) for channel in result * 1.0]
    print(f"\n{title}")
    print(f"  strides  {db.from_dlpack(x).strides} -> {db.from_dlpack(result).strides}")
    print(f"  {'shared' if plan.action == 'share' else 'copied':9}{'; '.join(plan.reasons)}")
    print(f"  computes channel means {means} in {to}")
    print(
        f"  time     {microseconds(lambda: db.convert(x, to, **keywords))}; "
        f"{OWN_CALLS[to]}.{name}: {microseconds(lambda: own_call(x))}"
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", default=Path(__file__).with_name("mandelbrot.png"))
    path = parser.parse_args().image
    try:
        with Image.open(path) as image:
            # JAX shares only memory that is aligned to 64 bytes.
            hwc = np.asarray(db.require(image.convert("RGB"), "C", align=64))
    except OSError as error:
        sys.exit(f"cannot decode {path}: {error}")
    chw = np.transpose(hwc, (2, 0, 1))
    print(f"{Path(path).name}, viewed as CHW: {db.from_dlpack(chw)}")

    in_jax = hop("NumPy to JAX, whose arrays must never change", chw, "jax")
    back = hop("JAX to NumPy, which gets it read-only", in_jax, "numpy")
    hop("That array to JAX again, with a promise", back, "jax", assume_no_writes=True)
    hop("NumPy, with RGB flipped to BGR, to JAX", chw[::-1], "jax")
    if importlib.util.find_spec("torch") is None:
        print("\nPyTorch is not installed here, so its three hops are left out.")
        return
    in_torch = hop("NumPy to PyTorch", chw, "torch")
    hop("PyTorch to NumPy", in_torch, "numpy")
    hop("JAX to PyTorch, whose own call would let it change the JAX array", in_jax, "torch")


if __name__ == "__main__":
    main()
