"""`load` with a target and the keywords of `convert_tree`."""

import itertools
import sys

import numpy as np
import pytest

import dlpack_bridge as db
from tests.storage.samples import DTYPES, bit_patterns, join, noise
from tests.support import need, run_child, since

both_ways = pytest.mark.parametrize("mmap", [True, False])
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
TARGETS = [None, "numpy", "torch", "jax", "tensorflow"]


def numbers(shape, dtype):
    """Whole numbers that every float holds."""
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each of the large ones is read in several tiles."""
    tensors = {
        "small": numbers((3, 5), "f4"),
        "small, transposed": numbers((3, 5), "f8").T,
        "empty": numbers((0, 3), "f8"),
        "flags": numbers((2, 3), "?"),
        "large": numbers((701, 1003), "f4"),
        "large, transposed": numbers((1003, 701), "f4").T,
        "large integers": numbers((3, 100_001), "i8"),
        "large, in memory order": numbers((501, 303), "c16").T,
    }
    db.save(path := tmp_path_factory.mktemp("targets") / "model.safetensors", tensors)
    return path, tensors


def outcome(call):
    try:
        return {name: (type(x), db.from_dlpack(x)) for name, x in call().items()}
    except db.BridgeError as error:
        return type(error)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"copy": True},
        {"assume_no_writes": True},
        {"dtype": "float16"},
        {"dtype": "float16", "order": "C"},
        {"dtype": "float32", "order": "F"},
        {"dtype": {"int64": "float32", "complex128": "complex64"}},
        {"dtype": {"complex128": "float32"}},
        {"dtype": "float16", "copy": False},
        {"order": "F"},
        {"order": (0, 1), "device": "cpu", "detach": True},
        {"order": "channels_last"},
    ],
    ids=str,
)
@pytest.mark.parametrize("to", TARGETS)
def test_it_gives_what_convert_tree_gives(to, keywords, saved):
    (path, tensors), _ = saved, to and need(to)
    keywords = {"narrow": True, **keywords}
    needed = outcome(lambda: db.convert_tree(db.load(path), to or db.Tensor, **keywords))
    for mmap in True, False:
        found = outcome(lambda mmap=mmap: db.load(path, to, mmap=mmap, **keywords))
        if isinstance(needed, type):
            assert found is needed
            continue
        assert list(found) == list(tensors)
        for name, (kind, x) in found.items():
            other_kind, other = needed[name]
            assert (kind, x.dtype, x.readonly) == (other_kind, other.dtype, other.readonly), name
            assert x.strides == other.strides or not x.size, name
            assert np.array_equal(x, tensors[name]), name


def test_a_tensor_is_laid_out_and_cast_from_any_order_to_any_other(path):
    base = numbers((67, 1, 131, 71), "f4")
    orders = [(*axes, 1) for axes in itertools.permutations((0, 2, 3))]
    for before, after in zip(orders * 2, orders[1:] + orders[::-1], strict=False):
        db.save(path, {"x": db.require(base, before)})
        for dtype in "float32", "float16", "float64":
            loaded = db.load(path, "numpy", order=after, dtype=dtype)["x"]
            assert loaded.transpose(after).flags.c_contiguous
            np.testing.assert_array_equal(loaded, base.astype(dtype), strict=True)


def test_every_dtype_can_be_given_another_order(path):
    db.save(path, tensors := {repr(dtype): noise(dtype, (4, 6), (1, 4)) for dtype in DTYPES})
    for name, x in db.load(path, order="C").items():
        assert (x.dtype, x.strides) == (tensors[name].dtype, (6, 1))
        assert bit_patterns(x) == bit_patterns(tensors[name])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float4_e2m1fn"])
def test_a_large_tensor_is_cast_to_and_from_a_narrow_float(dtype, path):
    since("ml_dtypes", 0, 5)
    narrow = getattr(need("ml_dtypes"), dtype)
    values = np.random.default_rng(0).uniform(-5, 5, (1501, 1502)).astype("f4")
    db.save(path, {"x": values})
    loaded = db.load(path, "numpy", dtype=dtype)["x"]
    assert loaded.tobytes() == values.astype(narrow).tobytes()
    db.save(path, {"x": loaded}, order="C")
    assert np.array_equal(db.load(path, "numpy", dtype="float32")["x"], loaded.astype("f4"))


@pytest.mark.parametrize("order", [None, "C", "F"])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("shape", [(3, 4, 5), (30, 40, 500)])
def test_a_value_that_does_not_fit_is_named_with_its_index(shape, dtype, order, path):
    values = np.zeros(shape, dtype).transpose(1, 2, 0)
    values[index := tuple(extent - 2 for extent in values.shape)] = 1e300
    db.save(path, {"first": np.ones((1, 1, 1)), "w": values})
    casts = {"float64": "float32", "complex128": "complex64"}
    with pytest.raises(db.DTypeError, match=r"^tensor 'w': .*1e\+300") as caught:
        db.load(path, "numpy", dtype=casts, order=order)
    assert str(index) in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"to": "troch"}, ValueError, "troch"),
        ({"to": np.float32}, TypeError, "pass it as dtype="),
        ({"dtyp": "float32"}, TypeError, r"load\(\) got an unexpected keyword argument 'dtyp'"),
        ({"dtype": "float33"}, ValueError, "float33"),
        ({"dtype": {"int8": "float33"}}, ValueError, "float33"),
        ({"order": "G"}, ValueError, "'G'"),
        ({"copy": "no"}, TypeError, "copy must be"),
        ({"device": "abacus"}, ValueError, "abacus"),
        ({"stream": 5}, ValueError, "no streams"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_bad_argument_is_refused_before_the_file_is_opened(arguments, error, message, path):
    with pytest.raises(error, match=message):
        db.load(path, **arguments)


@both_ways
@pytest.mark.parametrize("to", TARGETS)
def test_nothing_is_copied_after_it_is_read(to, mmap, path):
    immutable = to and need(to).__name__ in ("jax", "tensorflow")
    tensors = {"odd": numbers(3, "u1"), "small": numbers(5, "f4"), "large": numbers(10**6, "f4")}
    if immutable:  # they take it row-major, as it is stored
        tensors["transposed"] = numbers((3, 5), "f4").T
    db.save(path, tensors)
    for copy in None, True, False:
        with db.track_copies() as copies:
            loaded = db.load(path, to, mmap=mmap, copy=copy, order="C")
        assert copies == []
        assert all(np.array_equal(loaded[name], tensors[name]) for name in tensors)


def test_a_cast_and_a_relayout_are_one_copy(path):
    db.save(path, {"small": numbers((3, 5), "f4").T, "large": numbers((1000, 1000), "f4").T})
    with db.track_copies() as copies:
        db.load(path, "numpy", dtype="float16")
    assert [copy.nbytes for copy in copies] == [30, 2_000_000]
    assert all("float16 was asked for" in copy.reason for copy in copies)


@linux
@pytest.mark.parametrize(
    "keywords", [{}, {"assume_no_writes": True}, {"copy": False}, {"copy": True}], ids=str
)
@pytest.mark.parametrize("to", TARGETS)
def test_only_a_target_that_may_share_changing_memory_gets_the_mapping(to, keywords, path):
    immutable = to and need(to).__name__ in ("jax", "tensorflow")
    db.save(path, {"x": np.zeros(1024, "u1")})
    loaded = db.load(path, to, mmap=True, **keywords)["x"]
    with path.open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\7")
    is_mapped = not keywords.get("copy") and (bool(keywords) or not immutable)
    assert np.asarray(db.from_dlpack(loaded))[-1] == (7 if is_mapped else 0)


def test_a_misaligned_tensor_is_read_unless_copies_are_forbidden(path):
    need("jax")
    path.write_bytes(
        join({"x": {"dtype": "I16", "shape": [2], "data_offsets": [0, 4]}}, b"\1\0\2\0")
    )
    assert (path.stat().st_size - 4) % 64
    with pytest.raises(db.CopyRequiredError, match=r"tensor 'x': .*alignment.*pass copy=None"):
        db.load(path, "jax", mmap=True, copy=False)
    assert db.load(path, "jax", mmap=True, assume_no_writes=True)["x"].tolist() == [1, 2]


@both_ways
def test_jax_can_donate_each_of_two_tied_weights(mmap, path):
    jax = need("jax")
    db.save(path, dict.fromkeys("ab", np.ones(64, "f4")))
    step = jax.jit(lambda weights: {"a": weights["a"] + 1, "b": weights["b"] + 2}, donate_argnums=0)
    stepped = step(db.load(path, "jax", mmap=mmap))
    assert (stepped["a"][0], stepped["b"][0]) == (2, 3)


def test_jax_gets_the_usual_layout_of_a_channels_last_pointwise_filter(path):
    need("jax")
    weight = np.lib.stride_tricks.as_strided(numbers(24, "f4"), (6, 4, 1, 1), (16, 4, 16, 16))
    db.save(path, {"x": weight})
    assert db.load(path)["x"].strides == (4, 1, 4, 4)
    assert db.from_dlpack(db.load(path, "jax")["x"]).strides == (4, 1, 1, 1)


def test_a_true_that_is_not_1_is_made_1_for_jax(path):
    need("jax")
    db.save(path, {"x": np.array([0, 1, 7], "u1").view(bool)})
    assert db.load(path, "jax")["x"].sum() == 2


def test_a_target_may_be_a_module_a_type_or_a_tensor(path):
    db.save(path, {"x": np.arange(3)})
    for to in np, np.ndarray, np.zeros(2):
        assert type(db.load(path, to)["x"]) is np.ndarray
    assert type(db.load(path, to=db.Tensor)["x"]) is db.Tensor


def test_many_tensors_are_read_by_several_threads(path):
    sizes = np.random.default_rng(0).permutation([*range(700), 3_000_001, 70_001, 5_000_003])
    tensors = {str(size): numbers(size, "u1") for size in sizes}
    db.save(path, tensors)
    db.set_num_threads(3)
    try:
        loaded = db.load(path, "numpy")
    finally:
        db.set_num_threads(None)
    assert list(loaded) == list(tensors)
    assert all(np.array_equal(loaded[name], tensors[name]) for name in tensors)


@linux
@pytest.mark.parametrize("to", TARGETS[1:])
def test_peak_memory_is_the_tensors_and_a_fixed_amount(to, tmp_path):
    need(to)
    code = f"""
        import ctypes, re

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

        def beyond_the_tensors(load):
            ctypes.CDLL(None).malloc_trim(0)
            open("/proc/self/clear_refs", "w").write("5")
            before, loaded = peak(), load()
            return peak() - before - sum(db.from_dlpack(x).nbytes for x in loaded.values())

        path, to, large = {str(tmp_path / "x")!r}, {to!r}, np.ones((2048, 3072), "f4")
        db.convert(large[0], to)
        for tensors in [
            {{"x": large}},
            {{"x": large.T}},
            {{"x": large.view("f8")}},
            {{str(n): part for n, part in enumerate(np.split(large, 64))}},
        ]:
            db.save(path, tensors)
            for keywords in [
                {{}},
                {{"dtype": "float16"}},
                {{"dtype": "float16", "mmap": True}},
                {{"order": "F" if to in ("numpy", "torch") else "C"}},
                {{"copy": True, "mmap": True}},
            ]:
                print(beyond_the_tensors(lambda: db.load(path, to, narrow=True, **keywords)))
        print(beyond_the_tensors(lambda: db.convert_tree(db.load(path), to, copy=True)))
    """
    *growths, control = (int(line) / 2**20 for line in run_child(code).split())
    assert max(growths) < 10, growths
    assert control > 20
