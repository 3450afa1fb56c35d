"""The random layouts' speed-ups as an SVG that can be read on white and on black."""

import math

import numpy as np

from bench._layouts import DTYPES, MEBIBYTE, Layout

_GREY = "#808080"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "relayout",  # the same figures then give the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor"), _GREY),
    **dict.fromkeys(("xtick.color", "ytick.color"), _GREY),
}


def speed_ups(layouts: list[Layout], ratios: list[float], path: str) -> None:
    from matplotlib import figure, rc_context

    with rc_context(_STYLE):
        picture = figure.Figure(figsize=(7.5, 3.6), layout="constrained")
        axes = picture.subplots()
        for dtype, marker in zip(DTYPES, "os^Dv", strict=True):
            chosen = [index for index, layout in enumerate(layouts) if layout.dtype == dtype]
            itemsize = np.dtype(dtype).itemsize
            sizes = [math.prod(layouts[index].shape) * itemsize / MEBIBYTE for index in chosen]
            axes.scatter(sizes, [ratios[index] for index in chosen], 22, marker=marker, label=dtype)
        axes.axhline(1, color=_GREY, linestyle="--", linewidth=1)
        axes.loglog(base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.set(xlabel="Size of the copy, MiB", ylabel="Speed-up over NumPy or PyTorch")
        picture.legend(loc="outside right center", frameon=False)
        picture.savefig(path, format="svg", transparent=True, metadata={"Date": None})
