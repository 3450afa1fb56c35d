import gc
import importlib
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.integrations.executorch import load
from tests.support import aligned, need, read_only, run_child

torch = need("torch")
need("executorch.runtime")

from tests.integrations.carriers import CARRIERS  # noqa: E402
from tests.integrations.programs import IMAGE, NET  # noqa: E402

CONV_NETS = [f"{b}-{o}" for b in ("portable", "xnnpack") for o in ("contiguous", "channels_last")]


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def eager(x):
    return NET(torch.tensor(np.array(x))).detach().numpy()


def in_numpy(layout):
    n, c, h, w = IMAGE
    return {
        "contiguous": lambda: random(*IMAGE),
        "hwc": lambda: random(n, h, w, c).transpose(0, 3, 1, 2),
        "channels_last": lambda: random(n, h, w, c).swapaxes(1, 3).swapaxes(2, 3),
        "column_major": lambda: np.asfortranarray(random(*IMAGE)),
        "sliced": lambda: random(n, c + 1, 2 * h, w + 3)[:, 1:, ::2, 3:],
        "reversed": lambda: random(*IMAGE)[:, ::-1, :, ::-1],
    }[layout]()


def in_torch(layout):
    if layout == "reversed":
        return torch.from_numpy(random(*IMAGE)).flip(1, 3)  # it has no negative strides
    if layout == "channels_last":
        return torch.from_numpy(random(*IMAGE)).contiguous(memory_format=torch.channels_last)
    return torch.from_numpy(in_numpy(layout)).requires_grad_()


def in_jax(layout):
    # Only through DLPack does JAX hold a permuted array; its slices are dense copies.
    jax, x = need("jax"), in_numpy(layout)
    if layout in ("sliced", "reversed"):
        return jax.numpy.asarray(x)
    order = np.argsort(x.strides)[::-1]
    array = jax.dlpack.from_dlpack(aligned(x.transpose(order)).transpose(np.argsort(order)))
    assert np.asarray(array).strides == x.strides
    return array


@pytest.mark.parametrize("framework", [in_numpy, in_torch, in_jax])
@pytest.mark.parametrize("name", CONV_NETS)
def test_a_conv_net_matches_eager_pytorch(exported, name, framework):
    program = load(exported(name))
    for layout in ("contiguous", "hwc", "channels_last", "column_major", "sliced", "reversed"):
        x = framework(layout)
        (y,) = program.forward(x)
        assert isinstance(y, db.Tensor)
        assert y.layout.matches("channels_last" if "channels_last" in name else "C")
        expected = eager(x.detach().numpy() if framework is in_torch else x)
        np.testing.assert_allclose(y, expected, rtol=0, atol=1e-5, err_msg=layout)


def test_the_example_shows_the_wrong_result_and_the_right_one(capsys):
    example = Path(__file__).parents[2] / "examples" / "executorch_layouts.py"
    runpy.run_path(str(example), run_name="__main__")
    without, with_us = (
        float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:]
    )
    assert without > 0.01
    assert with_us < 1e-5


def test_copy_false(exported):
    path, fits, other = exported("portable-channels_last"), in_numpy("hwc"), random(*IMAGE)
    strict = load(path, copy=False)
    np.testing.assert_allclose(strict.forward(read_only(fits))[0], eager(fits), atol=1e-5)
    np.testing.assert_allclose(strict.forward(other, copy=True)[0], eager(other), atol=1e-5)
    for call in (lambda: strict.forward(other), lambda: load(path).forward(other, copy=False)):
        with pytest.raises(db.CopyRequiredError, match=r"forward\(\) input 0.*\(360, 120, 10, 1\)"):
            call()
    with pytest.raises(TypeError, match="copy must be"):
        load(path, copy="no")


def test_methods_and_their_layouts(exported):
    program = load(exported("assorted"))
    assert {"forward", "mixed", "answer"} < set(program.method_names)
    assert program.method("answer")() == [42]
    assert program.method("mixed").input_layouts == (db.Layout((2, 3), (3, 1)), *[None] * 4)
    assert program.method("dynamic").output_layouts == (db.Layout((4, 3, 8, 5), (120, 1, 15, 3)),)
    with pytest.raises(ValueError, match=r"no method 'backward'; it has .*'forward'"):
        program.method("backward")


@pytest.mark.parametrize(
    ("name", "method", "shape"),
    [
        ("assorted", "volume", (2, 3, 4, 5, 6)),
        ("unusual-orders", "permuted", (4, 2, 3)),
        ("unusual-orders", "one_channel", (2, 1, 4, 5)),
        ("unplanned", "forward", (2, 3)),
    ],
)
def test_other_dim_orders_and_memory_plans(exported, name, method, shape):
    method, x = load(exported(name)).method(method), random(*shape)
    for source in (x, np.asfortranarray(x), aligned(x, 1)):
        np.testing.assert_array_equal(method(source)[0], x + x)


def test_dtypes(exported):
    dtypes = (torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.float64)
    inputs = [torch.arange(6).reshape(3, 2).to(dtype).T for dtype in dtypes]
    for x, y in zip(inputs, load(exported("assorted")).method("dtypes")(*inputs), strict=True):
        torch.testing.assert_close(torch.from_dlpack(y), x.T, rtol=0, atol=0)


def test_numbers_and_none(exported):
    mixed, x = load(exported("assorted")).method("mixed"), np.ones((3, 2), np.float32).T
    scaled, count, nothing, total = mixed(x, np.int32(3), 1.5, True, None)
    np.testing.assert_array_equal(scaled, x * 4.5)
    assert (count, nothing, np.asarray(total)) == (3, None, 6)
    with pytest.raises(ValueError, match=r"input 2: found 1.50001, needed 1.5, which the export"):
        mixed(x, 3, 1.50001, True, None)
    with pytest.raises(TypeError, match="input 1: found ndarray, needed a number"):
        mixed(x, x, 1.5, True, None)


def test_a_mutated_input_comes_back_as_an_output(exported):
    x = np.ones((2, 3), np.float32)
    outputs = load(exported("assorted")).method("mutate")(read_only(x))
    assert [np.unique(y).tolist() for y in (x, *outputs)] == [[1], [2], [4]]


@pytest.mark.parametrize(("name", "peeked"), [("private-state", 1), ("shared-state", 3)])
def test_methods_keep_their_state_and_share_it_only_as_exported(exported, name, peeked):
    program, ones = load(exported(name)), np.ones(4, np.float32)
    program.method("add")(ones)
    program.method("other")(np.full(64, 9, np.float32))
    np.testing.assert_array_equal(program.method("add")(ones)[0], [2] * 4)
    np.testing.assert_array_equal(program.method("peek")(ones)[0], [peeked] * 4)


def test_what_the_runtime_would_get_wrong_is_refused(exported):
    from executorch.runtime import Runtime

    bare = Runtime.get().load_program(exported("unplanned"))
    assert not torch.equal(
        bare.load_method("mutate").execute([torch.ones(2, 3)])[1], torch.full((2, 3), 4.0)
    )
    with pytest.raises(db.BridgeError, match=r"input 0 is returned or mutated.*alloc_graph_input"):
        load(exported("unplanned")).method("mutate")


def test_dynamic_shapes(exported):
    program = load(exported("xnnpack-dynamic"))
    program.method("forward", min_shapes=[(1, 3, 4, 10)])
    for n, h in [(1, 4), (4, 16), (3, 7), (1, 4)]:
        x = random(n, 3, h, 10)
        np.testing.assert_allclose(program.forward(x)[0], eager(x), rtol=0, atol=1e-5)
    with pytest.raises(db.LayoutError, match=r"\(5, 3, 4, 10\), needed at most \(4, 3, 16, 10\)"):
        program.forward(random(5, 3, 4, 10))
    with pytest.raises(db.LayoutError, match="input 0: found 3 dimensions, needed 4"):
        program.forward(random(3, 4, 10))


def test_a_delegate_gets_only_the_declared_shape_until_the_bounds_are_known(exported):
    path, largest = exported("xnnpack-dynamic"), random(4, 3, 16, 10)
    np.testing.assert_allclose(load(path).forward(largest)[0], eager(largest), rtol=0, atol=1e-5)
    printed = run_child(f"""
        import pytest
        program = db.integrations.executorch.load({str(path)!r})
        for min_shapes in None, [None]:
            forward = program.method("forward", min_shapes=min_shapes)
            for shape in (1, 3, 4, 10), (1, 2, 4, 10), (1, 3, 2, 10), (0, 3, 16, 10):
                with pytest.raises(db.LayoutError) as refusal:
                    forward(np.zeros(shape, "f"))
        print(refusal.value)
    """)
    assert printed.startswith("forward() input 0: found shape (0, 3, 16, 10), below the declared")
    assert "min_shapes=" in printed


@pytest.mark.parametrize("carrier", CARRIERS)
def test_only_the_values_of_an_input_are_read(exported, carrier):
    program, x = load(exported("portable-contiguous")), in_numpy("hwc")
    (y,) = carrier(program.forward, torch.from_numpy(x))
    np.testing.assert_allclose(y, eager(x), rtol=0, atol=1e-5)


def test_a_name_from_the_file_is_shown_escaped(exported):
    program = load(exported("awkward-name"))
    with pytest.raises(TypeError) as refusal:
        program.method("red\x1b[31m")()
    assert r"red\x1b[31m() inputs" in str(refusal.value)
    assert r"with red\x1b[31m()>" in repr(program)


@pytest.mark.parametrize(
    ("min_shapes", "error", "message"),
    [
        ([], ValueError, r"found 0 minimum shape\(s\)"),
        ((1, 3, 4, 10), TypeError, "a shape or None for each input, found 1"),
        ([(1, 3, 4)], ValueError, "does not fit"),
        ([(1, 4, 4, 10)], ValueError, "does not fit"),
    ],
)
def test_bad_minimum_shapes(exported, min_shapes, error, message):
    with pytest.raises(error, match=message):
        load(exported("xnnpack-dynamic")).method("forward", min_shapes=min_shapes)


@pytest.mark.parametrize("name", ["assorted", "unplanned"])
def test_outputs_are_never_overwritten_and_outlive_the_program(exported, name, tmp_path):
    path, shape = tmp_path / "model.pte", (2, 3, 4) if name == "assorted" else (2, 3)
    path.write_bytes(exported(name).read_bytes())
    method = load(path).method("forward")
    path.write_bytes(b"")
    gc.collect()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(method, [np.full(shape, i, np.float32) for i in range(100)]))
    del method
    gc.collect()
    factor = 1 if name == "assorted" else 2
    assert [np.unique(y).tolist() for (y,) in results] == [[factor * i] for i in range(100)]


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([], TypeError, r"forward\(\) inputs: found 0, needed 1"),
        ([random(*IMAGE)] * 2, TypeError, "found 2, needed 1"),
        ([[random(*IMAGE)]], db.LayoutError, r"forward\(\) input 0: found 5 dimensions"),
        ([None], TypeError, "input 0.*found NoneType"),
        ([np.zeros(IMAGE)], db.DTypeError, "input 0.*float64.*float32"),
        ([random(2, 12, 10, 3)], db.LayoutError, r"input 0.*\(2, 12, 10, 3\).*\(2, 3, 12, 10\)"),
        ([random(1, 3, 12, 10)], db.LayoutError, r"input 0.*\(1, 3, 12, 10\)"),
        ([torch.zeros(IMAGE, device="meta")], db.BridgeError, "input 0.*meta"),
        ([db.from_pointer(4096, IMAGE, "float32", device="vulkan:0")], db.DeviceError, "vulkan:0"),
    ],
)
def test_bad_inputs(exported, inputs, error, message):
    with pytest.raises(error, match=message):
        load(exported("portable-contiguous")).forward(*inputs)


def test_a_failed_call_leaves_the_program_usable(exported):
    pick, x = load(exported("assorted")).method("pick"), random(4, 3)
    with pytest.raises(RuntimeError, match=r"pick\(\) of .*assorted.pte on inputs \[\(4, 3\), \(2"):
        pick(x, np.array([0, 9]))
    np.testing.assert_array_equal(pick(x, np.array([3, 1]))[0], x[[3, 1]])


def test_files_that_cannot_be_run(exported, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pte"):
        load(tmp_path / "absent.pte")
    with pytest.raises(db.InvalidTensorError, match=r"\.py is not a valid.*identifier"):
        load(__file__)
    with pytest.raises(RuntimeError, match=r"cannot load forward\(\).*external weight"):
        load(exported("external-weights")).forward(random(1, 2))


def test_what_crashes_the_bare_runtime(exported, tmp_path):
    printed = run_child(f"""
        from pathlib import Path
        from dlpack_bridge.integrations.executorch import load

        dynamic = load({str(exported("assorted"))!r}).method("dynamic")
        for shape in (0, 3, 2, 5), (2, 3, 0, 5):
            assert dynamic(np.zeros(shape, "f"))[0].shape == shape

        program = load({str(exported("xnnpack-dynamic"))!r})
        program.method("forward", min_shapes=[(1, 3, 4, 10)])
        assert program.forward(np.zeros((1, 3, 4, 10), "f"))[0].shape == (1, 4, 2, 8)
        for shape in (1, 3, 2, 10), (1, 2, 4, 10):
            try:
                program.forward(np.zeros(shape, "f"))
            except db.LayoutError as error:
                print(str(error).partition(", needed ")[2])

        path, accepted = Path({str(tmp_path / "damaged.pte")!r}), []
        for whole in {[str(exported(name)) for name in ("xnnpack-contiguous", "unplanned")]}:
            data = Path(whole).read_bytes()
            damaged = [data[:n] for n in range(0, len(data) - 8, 37)]
            damaged += [data[:n].ljust(len(data), fill) for n in (8, 48) for fill in (b"\\0", b"U")]
            for content in damaged:
                path.write_bytes(content)
                try:
                    load(path)
                    accepted.append((whole, len(content)))
                except db.InvalidTensorError as error:
                    assert "damaged.pte is not a valid ExecuTorch program" in str(error)
        print(accepted)
    """)
    assert printed.splitlines() == ["at least (1, 3, 4, 10)"] * 2 + ["[]"]


@pytest.mark.parametrize("lacking", ["module", "function", "field"])
def test_a_release_without_the_dim_order_is_refused(exported, monkeypatch, lacking):
    path, reader = exported("portable-contiguous"), "executorch.exir._serialize._program"
    if lacking == "module":
        monkeypatch.setitem(sys.modules, reader, None)
    elif lacking == "function":
        monkeypatch.delattr(importlib.import_module(reader), "deserialize_pte_binary")
    else:
        schema = importlib.import_module("executorch.exir.schema")
        monkeypatch.delitem(schema.Tensor.__dataclass_fields__, "dim_order")
    with pytest.raises(
        ImportError, match=r"cannot read dim orders with executorch \d.*pip install"
    ):
        load(path)
