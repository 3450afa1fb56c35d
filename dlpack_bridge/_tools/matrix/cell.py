"""One hand-off, and the verdict on it."""

import ctypes
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

import dlpack_bridge as db
from dlpack_bridge._tools.matrix.grid import LAYOUTS, sample
from dlpack_bridge.conformance._driver import Driver, Sample
from dlpack_bridge.conformance._facts import bits_of
from dlpack_bridge.conformance._frameworks import FRAMEWORKS
from dlpack_bridge.conformance._values import Array

Mode: TypeAlias = Literal["direct", "bridge"]  # the target's own from_dlpack, or `convert`

OUTCOMES = {
    "shared": "right, in the same memory",
    "copied": "right, through a copy",
    "unsupported": "refused, and the target has no such dtype or rank",
    "unbuilt": "this version of the source could not build the tensor",
    "refused": "refused, although the target could hold the values",
    "error": "accepted, but reading or using the result raises",
    "misexplained": "explain or copy=False disagrees with convert",
    "unprotected": "a write to the result changes read-only memory",
    "recast": "the dtype changed",
    "wrong": "the shape or the values changed",
    "crash": "the process died or hung",
}
RIGHT, NOT_COUNTED = ("shared", "copied"), ("unsupported", "unbuilt")


class Cell(NamedTuple):
    source: str
    target: str
    layout: str
    dtype: str


class Verdict(NamedTuple):
    outcome: str
    detail: str = ""


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]


def serve(*names: str) -> tuple[object, Callable[..., object]]:
    """A sandbox's child starts here. It reports the versions, and the imports that failed."""
    versions, failures = {}, {}
    for name in names:
        try:
            versions[name] = FRAMEWORKS[name].load()
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"
    return (versions, failures), judge


def judge(mode: Mode, cell: Cell) -> Verdict:
    source, target = FRAMEWORKS[cell.source], FRAMEWORKS[cell.target]
    given = sample(LAYOUTS[cell.layout], cell.dtype)
    expected = given.array.astype(given.array.dtype.newbyteorder("="), order="C")
    try:
        x = source.make(given)
    except Exception as error:
        return Verdict("unbuilt", _summary(error))
    refusals = Exception if mode == "direct" else db.BridgeError
    try:
        try:
            result = target.take(x) if mode == "direct" else db.convert(x, target.name)
        except refusals as refusal:
            possible = target.represents(given.layout.shape, cell.dtype) and target.has(cell.dtype)
            verdict = Verdict("refused" if possible else "unsupported", _summary(refusal))
        else:
            verdict = _on_arrival(given, source, x, target, result, expected)
        if mode == "direct" or verdict.outcome not in (*RIGHT, "refused", "unsupported"):
            return verdict
        no_copy = _without_copy(given, source, x, target, expected)
        return _against_plan(verdict, no_copy, x, target, expected)
    except Exception as error:
        return Verdict("error", _summary(error))


def _on_arrival(
    given: Sample, source: Driver, x: Any, target: Driver, result: Any, expected: Array
) -> Verdict:
    """Compare the result, a kernel's output for it and for its copy, and then the addresses."""
    return (
        _difference(target.read(result), expected)
        or _difference(target.read(target.use(result)), expected)
        or _difference(target.read(target.use(target.duplicate(result))), expected)
        or _sharing(given, source, x, target, result)
    )


def _difference(found: Array, expected: Array) -> Verdict | None:
    if found.dtype != expected.dtype:
        return Verdict("recast", f"{expected.dtype} became {found.dtype}")
    if found.shape != expected.shape:
        return Verdict("wrong", f"shape {expected.shape} became {found.shape}")
    ours, theirs = (np.frombuffer(each.tobytes(), np.uint8) for each in (expected, found))
    if ((ours ^ theirs) & (2 ** min(bits_of(expected.dtype.name), 8) - 1)).any():
        return Verdict("wrong", f"{expected.ravel()[:4]}... became {found.ravel()[:4]}...")
    return None


def _sharing(given: Sample, source: Driver, x: Any, target: Driver, result: Any) -> Verdict:
    if not given.layout.size:
        return Verdict("shared")
    address = source.address(x)
    if target.address(result) != address:
        return Verdict("copied")
    if (given.layout.read_only or source.immutable) and not target.immutable:
        before = ctypes.string_at(address, given.array.itemsize)
        target.overwrite(result)
        if ctypes.string_at(address, len(before)) != before:
            return Verdict("unprotected")
    return Verdict("shared")


def _without_copy(
    given: Sample, source: Driver, x: Any, target: Driver, expected: Array
) -> Verdict:
    """The verdict on `copy=False`. "copied" means that it raised CopyRequiredError."""
    try:
        result = db.convert(x, target.name, copy=False)
    except db.BridgeError as refusal:
        return Verdict("copied" if isinstance(refusal, db.CopyRequiredError) else "refused")
    if not target.immutable:  # the default call shared this memory, and has been checked
        return Verdict("shared")
    verdict = _on_arrival(given, source, x, target, result, expected)
    return Verdict("misexplained", "it was copied") if verdict.outcome == "copied" else verdict


def _against_plan(
    verdict: Verdict, no_copy: Verdict, x: Any, to: Driver, expected: Array
) -> Verdict:
    """`verdict`, unless `explain` disagrees with it or with `no_copy`, from `_without_copy`."""
    actions = {"shared": "share", "copied": "copy", "refused": "refuse", "unsupported": "refuse"}
    if no_copy.outcome not in actions:
        return no_copy._replace(detail=f"with copy=False: {no_copy.detail}")
    plan, done = db.explain(x, to.name), actions[verdict.outcome]
    if verdict.outcome in RIGHT and not expected.size:  # an empty copy cannot be told from a view
        done = actions[no_copy.outcome]
    allowed = {(plan.action, plan.action)}
    if to.immutable and plan.action == "copy":  # mutable memory is shared only with copy=False
        allowed.add(("copy", "share"))
    if (done, actions[no_copy.outcome]) in allowed:
        return verdict
    detail = f"convert: {verdict.outcome}; with copy=False: {no_copy.outcome}; explain: {plan}"
    return Verdict("misexplained", detail)
