"""Optional tensors, casts, views, memory that a kernel owns, stubs, and old extensions."""

import ast
import gc
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import dlpack_bridge as db
from tests.kernels import building
from tests.kernels.conftest import build_door
from tests.support import need

RELEASE_0_2 = "31ce9ba"


def matrix():
    return np.arange(12, dtype="f").reshape(4, 3)


def test_empty_like_of_none_is_an_error(binder):
    code = """
for call in door.like_nothing, lambda: door.like_optional(None):
    try:
        call()
    except ValueError as error:
        print(error)
"""
    assert (
        building.run_with(binder, code).splitlines()
        == ["empty_like needs a tensor, and found None"] * 2
    )
    assert binder.like_optional(matrix()).shape == (4, 3)


def test_a_refusal_inside_a_container_gives_its_reason(binder):
    parameter = need("torch").nn.Linear(3, 4).weight
    for call in binder.or_none, lambda x: binder.sizes([matrix(), x]):
        with pytest.raises(db.BridgeError, match="requires grad"):
            call(parameter)
        with pytest.raises(db.LayoutError, match="found 1 dimensions"):
            call(matrix()[0])
        with pytest.raises(TypeError, match="incompatible function arguments"):
            call(matrix().astype("d"))


def test_the_wrong_rank_shows_the_shape_that_was_found(binder):
    with pytest.raises(db.LayoutError, match=r"needed 2; it has shape \(2, 2, 3\)"):
        binder.axpy(1, matrix(), matrix().reshape(2, 2, 3), matrix())


def test_stubgen_writes_valid_stubs(folder):
    door, texts = build_door("nanobind", folder), []
    for module in door, door.declared:
        generator = need("nanobind.stubgen").StubGen(module)
        generator.put(module)
        texts.append(generator.get())
    functions = [
        {node.name: node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)}
        for text in texts
    ]
    annotation = ast.unparse(functions[0]["or_none"].args.args[0].annotation)
    assert "shape=(*, *)" in annotation
    imports = "\n".join(line for line in texts[0].splitlines() if line.startswith("from typing"))
    exec(f"{imports}\nx: {annotation}")
    assert (
        ast.unparse(functions[1]["affine"].args)
        == "x: object, a: float | int, b: float | int, y: object"
    )


def test_a_view_has_a_size_and_converts_to_one_that_promises_less(binder):
    assert binder.view_sizes(matrix()) == (12, 12, 12, 0, 5, 5, 5)


def test_a_tensor_of_void_is_cast_after_a_check(binder):
    assert binder.first_of_any(np.array([3, 4], "i4")[::-1]) == 4
    assert binder.first_of_any(np.full((2, 2), 0.1)) == 0.1
    with pytest.raises(db.DTypeError, match="found dtype float32, needed float64"):
        binder.first_of_any(matrix())
    with pytest.raises(db.LayoutError, match=r"with strides \(1, 2\), needed \(2, 1\)"):
        binder.first_of_any(np.ones((2, 2)).T)


@pytest.mark.parametrize("name", ["numpy", "torch", "jax.numpy"])
def test_memory_that_the_kernel_owns(binder, name):
    x = need(name).asarray(matrix())
    result = binder.owned(x, 1000)
    others = [binder.owned(x, 1000) * 0 for _ in range(5)]
    assert (type(result), result.tolist(), len(others)) == (type(x), [7] * 1000, 5)
    assert binder.owned(x, 0).shape == (0,)


def test_an_owner_lives_as_long_as_its_result(binder):
    binder.set_shared(1)
    shared, immutable = binder.shared(matrix()), binder.shared(need("jax").numpy.ones((1, 1)))
    binder.set_shared(2)
    assert (shared[0, 0], immutable[0, 0], binder.owners()) == (2, 1, 1)
    del shared
    with pytest.raises(db.LayoutError, match="found shape"):
        binder.misshapen()
    assert binder.owners() == 0


@pytest.mark.parametrize("name", ["numpy", "torch", "jax.numpy"])
def test_a_slice_of_an_input(binder, name):
    x = need(name).asarray(matrix())
    for axis, start, stop, step in (0, 1, 4, 2), (1, 2, 3, 2**62), (0, 4, 4, 1), (1, 0, 3, 1):
        result = binder.slice(x, axis, start, stop, step)
        expected = matrix()[(slice(None),) * axis + (slice(start, stop, step),)]
        assert (type(result), result.shape) == (type(x), expected.shape)
        assert result.tolist() == expected.tolist()
    assert binder.diagonal(x, 3).tolist() == [0, 4, 8]


def test_a_slice_shares_its_input_and_stays_inside_it(binder):
    x = matrix().copy()
    alive, result = weakref.ref(x), binder.slice(x[::-1], 0, 1, 3, 1)
    assert np.shares_memory(x, result)
    del x
    gc.collect()
    assert (alive() is not None, result[:, 0].tolist()) == (True, [6, 3])
    assert not binder.slice(np.broadcast_to(result, (2, 3)), 0, 0, 1, 1).flags.writeable
    with pytest.raises(IndexError, match="a slice needs"):
        binder.slice(result, 0, 1, 3, 1)
    with pytest.raises(db.LayoutError, match="reaches outside"):
        binder.diagonal(matrix(), 4)


def test_an_extension_that_was_built_against_0_2(tmp_path, folder):
    paths = "include", "tests/kernels/sources"
    command = ["git", "-C", Path(__file__).parent.parent.parent, "archive", RELEASE_0_2, *paths]
    if (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    source = tmp_path / paths[1] / "door_nanobind.cpp"
    compiler = [
        str(tmp_path / "include") if x == db.get_include() else x
        for x in building.compiler_for(source)
    ]
    built = tmp_path / "door_nanobind.so"
    building.run(*compiler, "-shared", source, *building.nanobind_runtime(folder), "-o", built)
    code = f"""
import sys; sys.path.append({str(tmp_path)!r})
import numpy as np, door_nanobind as door
x = np.arange(4, dtype="f").reshape(2, 2)
print(hasattr(door, "declared"), door.axpy_new(2, x.T, x).tolist())
try:
    door.axpy(1, x, x, x.T)
except BufferError as error:
    print(type(error).__name__)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.splitlines() == ["False [[0.0, 5.0], [4.0, 9.0]]", "LayoutError"]
