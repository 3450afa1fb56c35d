"""A framework allocates, copies, rearranges, casts and moves its own device memory.

One table of calls runs on a PyTorch device that the bridge has no driver for, and on arrays that
JAX has sharded. To run one row with a full traceback, give its pytest id:

    python -m tests.devices.test_other_devices copy-torch-transposed-float32
"""

import contextlib
import ctypes
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest

import dlpack_bridge as db
from tests.devices.owned import HOST, SHAPE, SOURCES, Case, numpy_dtype, see
from tests.devices.row_process import RowProcess, serve
from tests.support import aligned, need, read_only, release, since

LAYOUTS = ["row-major", "transposed", "stepped", "offset", "broadcast", "0-d", "empty"]
SHARDINGS = ["split", "split-and-replicated", "replicated", "0-d", "empty"]
EVERY = [
    *(Case("torch", layout, imported=flag) for layout in LAYOUTS for flag in (False, True)),
    *(Case("torch", "transposed", dtype) for dtype in ("bool", "bfloat16", "int64")),
    *(Case("torch", "stepped", dtype, True) for dtype in ("bool", "bfloat16", "int64")),
    *(Case("jax", sharding) for sharding in SHARDINGS),
    *(Case("jax", "split", dtype) for dtype in ("bool", "bfloat16", "int32")),
]
NATIVE = [case for case in EVERY if not case.imported]
FILLED = [case for case in EVERY if case.layout != "empty"]
FLOATS = [case for case in FILLED if case.dtype == "float32" and case.layout != "0-d"]
NATIVE_FLOATS = [case for case in FLOATS if not case.imported]
# For calls that take only the values, or only the device, of their case.
VALUES = [case for case in NATIVE if case.layout not in ("row-major", "stepped", "broadcast")]
FEW = [case for case in FLOATS if case.layout in ("transposed", "split")]
ONE = [case for case in FEW if not case.imported]

EXTREMES = 64  # bytes: room for a few scalars, and a third of the smallest matrix


# Outcomes. Each makes a call, and checks what it gave and what it cost.


def check(s, result, kind, device, *, dtype=None, order=None):
    """`result` holds the known values. `kind` may be "own", "other" or "kind", as `s` has them."""
    seen, kind = see(result), getattr(s, kind, kind)
    expected = s.values.astype(numpy_dtype(dtype)) if dtype else s.values
    assert seen.kind == kind, f"got {seen.kind}, expected {kind}"
    assert seen.device == device, f"on {seen.device}, expected {device}"
    np.testing.assert_array_equal(seen.values, expected, strict=True)
    assert order is None or order in seen.orders, f"in order {seen.orders}, expected {order}"
    return seen


def check_copy(s, result, kind, device, *, dtype=None, order=None):
    """A copy is dense, and keeps its source's order unless JAX takes it or one is asked for."""
    seen = check(s, result, kind, device, dtype=dtype, order=order)
    # JAX may move an array without a copy of a shard that is in place, as neither can change.
    if not (seen.kind == s.seen.kind == "jax" and device != s.seen.device):
        assert not seen.overlaps(s.seen), "it shares its source's memory"
    assert seen.orders, "it is not dense"
    if order is None:
        kept = {"C"} if seen.kind == "jax" else s.seen.orders
        assert kept <= seen.orders, f"in order {seen.orders}, expected {kept}"
    foretold(s, "copy")


def foretold(s, action):
    # Sharing no elements cannot be told from copying them.
    allowed = {action} if s.values.size or action == "refuse" else {"share", "copy"}
    assert all(plan.action in allowed for plan in s.plans), f"{s.plans}, expected {action}"


def shared(kind="own"):
    def outcome(s, call):
        with s.spending(allocations=0):
            result = call(s)
        seen = check(s, result, kind, s.device)
        assert seen.memory == s.seen.memory, "it does not share its source's memory"
        foretold(s, "share")

    return outcome


def copied(kind="own", order=None):
    def outcome(s, call):
        with s.spending(allocations=1):
            result = call(s)
        check_copy(s, result, kind, s.device, order=order)

    return outcome


def arranged(order, kind="own", otherwise=None):
    """Shared if it is in this order already, and otherwise copied."""

    def outcome(s, call):
        chosen = shared(kind) if order in s.seen.orders else otherwise or copied(kind, order)
        chosen(s, call)

    return outcome


def cast(dtype, kind="own", order=None):
    def outcome(s, call):
        with s.spending(up=EXTREMES, down=EXTREMES):
            result = call(s)
        check_copy(s, result, kind, s.device, dtype=dtype, order=order)

    return outcome


def downloaded(kind="own", order=None, dtype=None):
    def outcome(s, call):
        itemsize = max(s.values.itemsize, numpy_dtype(dtype or "bool").itemsize)
        with s.spending(up=EXTREMES, down=s.values.size * itemsize + EXTREMES):
            result = call(s)
        check_copy(s, result, kind, HOST, dtype=dtype, order=order)

    return outcome


def uploaded(make=aligned, kind="own", order=None, dtype=None):
    """The call gets `s.host`, which `make` builds. Aligned memory tempts JAX to share it."""

    def outcome(s, call):
        s.host = make(s.values)
        s.seen = see(s.host)
        with s.spending(allocations=None if dtype else 1, up=s.values.nbytes, down=EXTREMES):
            result = call(s)
        check_copy(s, result, kind, s.device, dtype=dtype, order=order)

    return outcome


@contextlib.contextmanager
def raising(error, pattern):
    """As `pytest.raises`, whose failure is no `Exception`."""
    try:
        yield
    except error as raised:
        if not re.search(pattern, str(raised)):
            raise AssertionError(f"the message lacks {pattern!r}") from raised
    else:
        raise AssertionError(f"no {error.__name__} was raised")


def refused(error, pattern):
    def outcome(s, call):
        with s.spending(allocations=0), raising(error, pattern):
            call(s)
        foretold(s, "refuse")

    return outcome


def unfit(value):
    """`explain` tries no cast, so it foretells a copy."""

    def outcome(s, call):
        with raising(db.DTypeError, rf"value {value}.* at index \(0, 5\)"):
            call(s)
        foretold(s, "copy")

    return outcome


def if_jax_permutes(outcome):
    """Some releases scramble a permuted array, so they are given none."""

    def chosen(s, call):
        is_refused = "F" not in s.seen.orders and release("jax") < (0, 11, 2)
        (refused(db.LayoutError, "row-major") if is_refused else outcome)(s, call)

    return chosen


def itself(s, call):
    """The call makes its own checks."""
    call(s)


# Calls that take more than a line.


def to(target, **keywords):
    return lambda s: s.convert(s.x, s.own if target == "own" else target, **keywords)


def upload(**keywords):
    return lambda s: s.convert(s.host, s.own, device=s.device, **keywords)


def reversed_rows(values):
    return values[::-1].copy()[::-1]


def received(spec, x):
    return db.accepts(x=spec)(lambda x: x)(x)


def gradient_through(function):
    def call(s):
        weights = np.arange(s.values.size, dtype="float32").reshape(SHAPE)
        if s.own == "jax":
            slopes = need("jax").grad(lambda x: (function(s, x) * weights).sum())(s.x)
        else:
            x, on_device = s.x.detach().requires_grad_(), need("torch").tensor(weights).to(s.device)
            with s.spending(up=EXTREMES, down=EXTREMES):
                (function(s, x) * on_device).sum().backward()
            slopes = x.grad
        np.testing.assert_array_equal(see(slopes).values, weights, strict=True)

    return call


def flattened(s, x):
    """PyTorch's `view` fails unless `accepts` has rearranged the tensor."""
    x = received(db.Spec("C"), x)
    return x.view(-1).view(SHAPE) if s.own == "torch" else x


def gradient_across(s):
    x = with_gradient(s)
    db.wrap(lambda y: (y * y).sum() / 2, "jax", device="cpu")(x).backward()
    check(s, x.grad, "torch", s.device)


def with_gradient(s):
    return s.x.detach().requires_grad_()


def check_empty(make, kind="own", order="C"):
    def call(s):
        with s.spending(allocations=1):
            result = make(s)
        seen, expected = see(result), (getattr(s, kind, kind), s.values.shape, s.values.dtype)
        assert (seen.kind, seen.values.shape, seen.values.dtype) == expected, seen
        assert seen.device == s.device, seen.device
        assert order in seen.orders, seen.orders
        assert not seen.overlaps(s.seen)

    return call


@contextlib.contextmanager
def saved(tensor):
    with tempfile.TemporaryDirectory() as folder:
        db.save(path := Path(folder, "x.safetensors"), {"x": tensor})
        yield path


def save(s):
    import safetensors.torch

    with saved(s.x) as path:
        check(s, safetensors.torch.load_file(path)["x"], "torch", HOST)
        return db.load(path, "numpy")["x"]


def load(name=lambda device: device, **keywords):
    def call(s):
        with saved(s.host) as path:
            return db.load(path, s.own, device=name(s.device), **keywords)["x"]

    return call


def compare(s):
    with s.spending(down=3 * s.values.nbytes):
        db.testing.assert_close(s.x, s.values, rtol=0, atol=0)
        db.testing.assert_close({"x": s.native}, {"x": s.x}, rtol=0, atol=0)


def compare_unequal(s):
    other, index = s.values.copy(), (3, 7)[: s.values.ndim]
    other[index] = not other[index]
    with raising(AssertionError, r"^1 of \d+ values" if index else "differ"):
        db.testing.assert_close(s.x, other)
    if index:
        with raising(AssertionError, re.escape(f"at index {index}")):
            db.testing.assert_close(other, s.x)


def inside(framework, **keywords):
    """What a wrapped function receives."""

    def call(s):
        arguments = []
        db.wrap(arguments.append, getattr(s, framework, framework), **keywords)(s.x)
        return arguments[0]

    return call


def answer(framework, **keywords):
    """The answer is in the caller's framework."""

    def call(s):
        result = see(db.wrap(lambda x: x + x, getattr(s, framework, framework), **keywords)(s.x))
        assert result.kind == s.kind, result.kind
        np.testing.assert_array_equal(result.values, 2 * s.values, strict=True)
        # No sharding is promised for the answer of a function that ran on the host.
        if framework == "own" or s.own == "torch":
            assert result.device == s.device, result.device

    return call


def in_tree(target, **keywords):
    def call(s):
        tree = db.convert_tree({"a": [s.x, "text"]}, getattr(s, target, target), **keywords)
        leaf, text = tree["a"]
        assert text == "text"
        return leaf

    return call


# The table.

ROWS = {}
SAME = object()


def row(name, call, on_torch=itself, on_jax=SAME, *, cases=EVERY, planted=()):
    """A call, with its outcomes on PyTorch's device and on a sharded array. None omits one."""
    outcomes = {"torch": on_torch, "jax": on_torch if on_jax is SAME else on_jax}
    for case in cases:
        if outcomes[case.owner]:
            assert f"{name}-{case}" not in ROWS
            ROWS[f"{name}-{case}"] = case, planted, outcomes[case.owner], call


NEEDS_COPY = refused(db.CopyRequiredError, "pass copy=None")
NEEDS_DEVICE = refused(db.DeviceError, "device=.cpu.")
# Arrays that are sharded over CPU devices are gathered without being asked.
GATHERED = downloaded("Tensor")

# fmt: off
row("own", to("own"), shared())
row("no_copy", to("own", copy=False), shared())
row("copy", to("own", copy=True), copied())
row("C", to("own", order="C"), arranged("C"))
row("F", to("own", order="F"), arranged("F"), if_jax_permutes(arranged("F")))
row("F_copy", to("own", order="F", copy=True), copied(order="F"),
    if_jax_permutes(copied(order="F")))
row("C_no_copy", to("own", order="C", copy=False), arranged("C", otherwise=NEEDS_COPY))
row("narrow", to("own", narrow=True), shared())
row("detach", to("own", detach=True), shared(), cases=FEW)
row("no_writes", to("own", assume_no_writes=True), shared(), cases=FEW)
row("no_stream", to("own", stream=-1), shared(), None, cases=FEW)
row("same_device", lambda s: s.convert(s.x, s.own, device=s.device), shared())
row("same_device_text", to("own", device="toy:0"), shared(), None, cases=FEW)
row("same_device_bare", to("own", device="toy"), shared(), None, cases=FEW)
row("same_device_copy", lambda s: s.convert(s.x, s.own, device=s.device, copy=True), copied())
row("like_itself", lambda s: s.convert(s.x, s.native), shared())

row("same_dtype", lambda s: s.convert(s.x, s.own, dtype=s.values.dtype.name), shared())
row("float16", to("own", dtype="float16"), cast("float16"))
row("uint8", to("own", dtype="uint8"), cast("uint8"))
row("float16_C", to("own", dtype="float16", order="C"), cast("float16", order="C"), cases=FLOATS)
row("float16_F", to("own", dtype="float16", order="F"), cast("float16", order="F"),
    if_jax_permutes(cast("float16", order="F")), cases=FLOATS)
row("cast_no_copy", to("own", dtype="float16", copy=False), NEEDS_COPY, cases=FEW)
row("mask", to("own", dtype="float16"), cast("float16"), cases=FLOATS, planted=[-np.inf])
row("nan", to("own", dtype="float16"), cast("float16"), cases=FEW, planted=[np.nan, np.inf])
row("overflow", to("own", dtype="float16"), unfit(70000), cases=FLOATS, planted=[7e4])
row("mask_overflow", to("own", dtype="float16"), unfit(70000), cases=FEW, planted=[7e4, np.inf])
row("nan_to_int", to("own", dtype="int32"), unfit("(?i:nan)"), cases=FEW, planted=[np.nan])
row("wraps", to("own", dtype="uint8"), unfit(-1), planted=[-1],
    cases=[case for case in EVERY if case.dtype.startswith("int")])

row("cpu", to("own", device="cpu"), downloaded())
row("cpu_C", to("own", device="cpu", order="C"), downloaded(order="C"), cases=FLOATS)
row("cpu_no_copy", to("own", device="cpu", copy=False), NEEDS_COPY, cases=FEW)
row("numpy", to("numpy"), NEEDS_DEVICE, downloaded("numpy"))
row("numpy_cpu", to("numpy", device="cpu"), downloaded("numpy"))
row("numpy_copy", to("numpy", device="cpu", copy=True), downloaded("numpy"), cases=FEW)
row("numpy_F", to("numpy", device="cpu", order="F"), downloaded("numpy", "F"))
row("numpy_int16", to("numpy", device="cpu", dtype="int16"), downloaded("numpy", dtype="int16"))
row("numpy_overflow", to("numpy", device="cpu", dtype="float16"), unfit(70000),
    cases=FEW, planted=[7e4])
row("like_numpy", to(np.zeros(1)), downloaded("numpy"), cases=FEW)
row("other", lambda s: s.convert(s.x, s.other), NEEDS_DEVICE, downloaded("other"), cases=FLOATS)
row("other_cpu", lambda s: s.convert(s.x, s.other, device="cpu"), downloaded("other"),
    cases=[case for case in EVERY if case.dtype != "int64"])
row("other_narrow", to("jax", device="cpu", narrow=True), downloaded("jax", dtype="int32"),
    cases=[case for case in EVERY if case.dtype == "int64"])

row("Tensor", to(db.Tensor), shared("Tensor"), GATHERED)
row("Tensor_copy", to(db.Tensor, copy=True), copied("Tensor"), GATHERED)
row("Tensor_F", to(db.Tensor, order="F"), arranged("F", "Tensor"), downloaded("Tensor", "F"))
row("Tensor_float16", to(db.Tensor, dtype="float16"), cast("float16", "Tensor"),
    downloaded("Tensor", dtype="float16"))
row("Tensor_cpu", to(db.Tensor, device="cpu"), downloaded("Tensor"))
row("import", lambda s: db.from_dlpack(s.x), shared("Tensor"), GATHERED)
row("import_no_copy", lambda s: db.from_dlpack(s.x, copy=False), shared("Tensor"), NEEDS_COPY,
    cases=FEW)
row("import_copy", lambda s: db.from_dlpack(s.x, copy=True), copied("Tensor"), GATHERED)
row("import_cpu", lambda s: db.from_dlpack(s.x, device="cpu"), downloaded("Tensor"))
row("import_same_device", lambda s: db.from_dlpack(s.x, device=s.device), shared("Tensor"), None,
    cases=FEW)

row("require_C", lambda s: db.require(s.x, "C"), arranged("C", "Tensor"), downloaded("Tensor", "C"))
row("require_F", lambda s: db.require(s.x, "F"), arranged("F", "Tensor"), downloaded("Tensor", "F"))
row("require_cpu", lambda s: db.require(s.x, device="cpu"), refused(db.DeviceError, "cpu"),
    GATHERED, cases=FEW)
row("require_dtype", lambda s: db.require(s.x, "C", dtype="int8"), refused(db.DTypeError, "int8"),
    cases=FEW)
row("require_writable", lambda s: db.require(s.x, "C", writable=True),
    arranged("C", "Tensor", refused(db.LayoutError, "writ|overlap")), None, cases=FLOATS)
row("accepts_C", lambda s: received(db.Spec("C"), s.x), arranged("C", "kind"))
row("accepts_F", lambda s: received(db.Spec("F"), s.x), arranged("F", "kind"),
    if_jax_permutes(arranged("F")))
row("accepts_device", lambda s: received(db.Spec("C", device=s.device), s.x),
    arranged("C", "kind"), None, cases=FEW)
row("accepts_shape", lambda s: received(db.Spec("C", shape=(3, None)), s.x),
    refused(db.LayoutError, "shape"), cases=FEW)

row("gradient_accepts", gradient_through(flattened), cases=NATIVE_FLOATS)
row("gradient_F", gradient_through(lambda s, x: db.convert(x, s.own, order="F", copy=True)),
    itself, None, cases=NATIVE_FLOATS)
row("gradient_cast", gradient_through(lambda s, x: db.convert(x, s.own, dtype="float16")),
    cases=ONE)
row("gradient_wrap", gradient_through(lambda s, x: db.wrap(lambda y: y * 1, "torch")(x)),
    cases=ONE)
row("gradient_across", gradient_across, itself, None, cases=ONE)
row("gradient_kept", lambda s: s.convert(with_gradient(s), "numpy", device="cpu"),
    refused(db.BridgeError, "detach"), None, cases=ONE)
row("gradient_cut", lambda s: s.convert(with_gradient(s), "numpy", device="cpu", detach=True),
    downloaded("numpy"), None, cases=ONE)

row("upload", upload(), uploaded(), cases=VALUES)
row("upload_transposed", upload(), uploaded(np.asfortranarray), cases=ONE)
row("upload_reversed", upload(), uploaded(reversed_rows), cases=ONE)
row("upload_read_only", upload(), uploaded(lambda v: read_only(aligned(v))), cases=ONE)
row("upload_broadcast", upload(), uploaded(lambda values: np.broadcast_to(values[0], SHAPE)),
    cases=[Case("torch", "broadcast")])
row("upload_copy", upload(copy=True), uploaded(), cases=ONE)
row("upload_C", upload(order="C"), uploaded(np.asfortranarray, order="C"), cases=ONE)
row("upload_F", upload(order="F"), uploaded(order="F"), None, cases=ONE)
row("upload_int16", upload(dtype="int16"), uploaded(dtype="int16"), cases=ONE)
row("upload_no_copy", lambda s: s.convert(s.values, s.own, device=s.device, copy=False),
    NEEDS_COPY, cases=ONE)
row("upload_text", lambda s: s.convert(s.host, s.own, device="toy:0"), uploaded(), None, cases=ONE)
row("upload_bare", lambda s: s.convert(s.host, s.own, device="toy"), uploaded(), None, cases=ONE)
row("upload_own", upload(), uploaded(lambda values: need("torch").tensor(values)), cases=ONE)
row("upload_jax", upload(), uploaded(lambda values: need("jax").numpy.array(values)), cases=ONE)
row("upload_like", lambda s: s.convert(s.host, s.x), uploaded(), None, cases=VALUES)
row("upload_import", lambda s: db.from_dlpack(s.host, device=s.device), uploaded(kind="Tensor"),
    None, cases=ONE)

row("empty_like", check_empty(lambda s: db.empty(s.values.shape, like=s.x)), itself, None,
    cases=VALUES)
row("empty_like_F", check_empty(lambda s: db.empty(SHAPE, like=s.x, order="F"), "kind", "F"),
    itself, None, cases=FEW)
row("empty_device", check_empty(lambda s: db.empty(SHAPE, like=s.own, device=s.device)), cases=ONE)
row("empty_text", check_empty(lambda s: db.empty(SHAPE, like=s.own, device="toy:0")), itself, None,
    cases=ONE)
row("empty_Tensor", check_empty(lambda s: db.empty(SHAPE, device=s.device), "Tensor"), itself, None,
    cases=ONE)

row("save", save, downloaded("numpy"))
row("load", load(), uploaded(), cases=VALUES)
row("load_text", load(str), uploaded(np.asfortranarray), None, cases=ONE)
row("load_float16", load(dtype="float16"), uploaded(dtype="float16"), cases=ONE)
row("close", compare)
row("not_close", compare_unequal, cases=FILLED)

row("wrap_own", inside("own"), shared())
row("wrap_C", inside("own", inputs=db.Spec("C")), arranged("C"), cases=FLOATS)
row("wrap_numpy", inside("numpy"), NEEDS_DEVICE, downloaded("numpy"), cases=FEW)
row("wrap_cpu", inside("numpy", device="cpu"), downloaded("numpy"))
row("answer_own", answer("own"), cases=FEW)
row("answer_other", answer("other", device="cpu"), cases=FEW)

row("tree", in_tree("own"), shared(), cases=FLOATS)
row("tree_copy", in_tree("own", copy=True), copied(), cases=FLOATS)
row("tree_C", in_tree("own", order="C"), arranged("C"), cases=FLOATS)
row("tree_float16", in_tree("own", dtype="float16"), cast("float16"), cases=FLOATS)
row("tree_numpy", in_tree("numpy"), refused(db.DeviceError, r"\['a'\]\[0\]"), downloaded("numpy"),
    cases=FEW)
row("tree_cpu", in_tree("numpy", device="cpu"), downloaded("numpy"))
row("tree_upload", lambda s: db.convert_tree([s.host], s.own, device=s.device)[0], uploaded(),
    cases=ONE)
# fmt: on

CALLS = list(ROWS)
row("crash", lambda s: ctypes.string_at(s.x.data_ptr(), 4), itself, None, cases=ONE)


def run(name):
    case, planted, outcome, call = ROWS[name]
    source = SOURCES[case.owner](case, planted)
    outcome(source, call)
    np.testing.assert_array_equal(see(source.native).values, source.values, "the source changed")


@pytest.fixture(scope="module")
def children():
    """One for each framework, so that JAX's rows run in a PyTorch that has no extra device."""
    since("torch", 2, 13)
    for module in "jax", "ml_dtypes", "safetensors":
        need(module)
    with contextlib.ExitStack() as stack:
        yield {o: stack.enter_context(contextlib.closing(RowProcess(__name__))) for o in SOURCES}


@pytest.mark.parametrize("name", CALLS)
def test_row(children, name):
    if failure := children[ROWS[name][0].owner].failure_of(name):
        pytest.fail(f"{failure}\nTo run it alone: python -m {__name__} {name}", pytrace=False)


def test_the_host_cannot_read_the_device(children):
    failure = children["torch"].failure_of("crash-torch-transposed-float32")
    assert "the child process ended" in failure


if __name__ == "__main__":
    os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_force_host_platform_device_count=4")
    serve(run)
