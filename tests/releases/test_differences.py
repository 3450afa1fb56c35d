"""What some release of a framework lacks or gets wrong. Every release must give the same result."""

import contextlib
import ctypes

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.integrations.torch import enforce
from tests.frameworks.natives import (
    OTHERS,
    assert_holds,
    framework,
    jax_with_permuted_arrays,
    make,
)
from tests.support import aligned, element_strides, need, since


@pytest.mark.parametrize("source", ["numpy", "torch", "jax", *OTHERS])
def test_anything_is_shared_with_torch(source):
    x, values = make(source)
    result = db.convert(x, need("torch"), copy=False, assume_no_writes=True)
    assert result.data_ptr() == framework(source).address(x)
    assert_holds("torch", result, values)


@pytest.mark.parametrize("subclass", [False, True])
@pytest.mark.parametrize(
    ("shape", "strides"), [((1024, 1), (1, 1024)), ((1, 77), (77, 1)), ((2, 1, 3), (3, 500, 1))]
)
def test_torch_strides_of_short_axes_are_kept(shape, strides, subclass):
    torch = need("torch")
    x = torch.arange(1024.0).as_strided(shape, strides)
    x = x.as_subclass(type("Subclass", (torch.Tensor,), {})) if subclass else x
    assert db.from_dlpack(x).strides == strides
    result = db.convert(x, "numpy", copy=False)
    assert (element_strides(result), result.tolist()) == (strides, x.tolist())
    assert db.convert(result, torch).stride() == strides


def test_the_strides_of_a_transposed_memory_map_are_kept(tmp_path):
    mapped = np.memmap(tmp_path / "row", "f", "w+", shape=(1, 1024)).T
    assert db.from_dlpack(mapped).strides == (1, 1024)


def copied_by_jax(x):
    return (need("jax").device_put(x, may_alias=False) + 0).tolist()


JAX_SOURCES = {
    "transposed": lambda a: a.T,
    "permuted": lambda a: a.transpose(1, 2, 0),
    "permuted and reversed": lambda a: a.transpose(2, 0, 1)[::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], (5, 3, 4)),
    "broadcast and transposed": lambda a: np.broadcast_to(a[0].T, (5, 4, 3)),
    "one column": lambda a: a.reshape(1, -1).T,
}


@pytest.mark.filterwarnings("error::dlpack_bridge.BridgeWarning")
@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("layout", JAX_SOURCES)
def test_jax_is_right_after_a_copy_of_its_own(layout, copy):
    source = JAX_SOURCES[layout](aligned(np.arange(24, dtype="f").reshape(2, 3, 4)))
    result = db.convert(source, need("jax"), copy=copy)
    assert result.tolist() == (result + 0).tolist() == copied_by_jax(result) == source.tolist()


def as_this_jax_treats_a_permuted_array(refusal):
    is_right = jax_with_permuted_arrays() == "is right"
    return contextlib.nullcontext() if is_right else pytest.raises(refusal, match="jax")


def test_copy_false_insists_on_a_permuted_jax_array():
    source = aligned(np.arange(6, dtype="f").reshape(2, 3)).T
    with as_this_jax_treats_a_permuted_array(db.CopyRequiredError):
        result = db.convert(source, "jax", copy=False)
        assert result.unsafe_buffer_pointer() == source.ctypes.data
        assert (result + 0).tolist() == source.tolist()


def test_a_spec_insists_on_a_permuted_jax_array():
    x = need("jax.numpy").arange(6.0).reshape(2, 3)
    with as_this_jax_treats_a_permuted_array(db.LayoutError):
        result = db.accepts(x=db.Spec("F"))(lambda x: x)(x)
        assert (db.from_dlpack(result).strides, (result + 0).tolist()) == ((1, 2), x.tolist())


def test_no_permuted_array_is_kept_from_a_jax_that_is_right():
    """The evidence for the adapter's list of releases, from JAX's own import."""
    jnp, source = need("jax.numpy"), aligned(np.arange(6, dtype="f").reshape(2, 3)).T
    try:
        is_right = copied_by_jax(jnp.from_dlpack(source)) == source.tolist()
    except (AssertionError, RuntimeError):
        is_right = False
    assert (db.explain(source, "jax", copy=False).action == "share") == is_right


def test_a_bool_ort_value_stays_bool():
    ort, mask = need("onnxruntime"), np.array([True, False, True])
    result = db.convert(ort.OrtValue.ortvalue_from_numpy(mask), "numpy", copy=False)
    np.testing.assert_array_equal(result, mask, strict=True)
    value = db.convert(mask, ort, copy=False)
    assert (value.data_type(), value.data_ptr()) == ("tensor(bool)", mask.ctypes.data)
    assert_holds("onnxruntime", value, mask)


def test_an_arrow_array_is_read_only():
    pa = need("pyarrow")
    array = pa.array([1, 2, 3])
    for x in array, pa.chunked_array([array]), pa.FixedSizeListArray.from_arrays(array, 3):
        with pytest.raises(ValueError, match="read-only"):
            db.convert(x, "numpy", copy=False)[0] = 9
    db.convert(array, need("torch")).zero_()
    assert array.to_pylist() == [1, 2, 3]


@pytest.mark.parametrize("name", ["pyarrow", "onnxruntime", "mlx"])
def test_a_release_without_dlpack_is_a_source_and_a_target(name):
    (x, values), address = make(name), framework(name).address
    array = db.convert(x, "numpy", copy=False)
    assert (array.ctypes.data, array.tolist()) == (address(x), values.tolist())
    result = db.convert(values, name)
    assert_holds(name, result, values)
    assert (address(result) == values.ctypes.data) == (name != "mlx")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, f"float8_{kind}") for name in ("torch", "jax") for kind in ("e4m3fn", "e5m2")),
        *((name, "bfloat16") for name in ("tensorflow", "mlx")),
    ],
)
def test_narrow_floats_cross_where_the_frameworks_dlpack_lacks_them(name, dtype):
    need("ml_dtypes")
    x, values = make(name, dtype=dtype)
    array = db.convert(x, "numpy", copy=False)
    assert (array.dtype, array.tobytes()) == (values.dtype, values.tobytes())
    assert array.ctypes.data == framework(name).address(x)
    assert_holds(name, db.convert(values, name), values)


@pytest.fixture
def wrapper():
    since("torch", 2, 14)
    return need("torch.utils.dlpack").ReadOnlyTensorWrapper


def test_torchs_read_only_wrapper_is_shared_read_only(wrapper):
    torch = need("torch")
    x = torch.arange(6.0).reshape(2, 3).T
    array = db.convert(wrapper(x), "numpy", copy=False)
    assert (array.ctypes.data, array.flags.writeable) == (x.data_ptr(), False)
    assert (element_strides(array), array.tolist()) == (x.stride(), x.tolist())
    assert db.convert(wrapper(x), torch).data_ptr() != x.data_ptr()
    with pytest.raises(db.ReadOnlyError):
        db.copyto(wrapper(x), x)


def test_torchs_read_only_wrapper_is_guarded_like_any_tensor(wrapper):
    torch = need("torch")
    z = torch.tensor([1 + 2j])
    assert db.convert(wrapper(z.conj()), "numpy").tolist() == [1 - 2j]
    assert db.convert(wrapper(z.conj().imag), "numpy").tolist() == [-2]
    with pytest.raises(db.BridgeError, match="requires grad"):
        db.from_dlpack(wrapper(torch.ones(2, requires_grad=True)))
    lazy = torch._lazy_clone(z)
    assert db.from_dlpack(wrapper(lazy)).data_ptr == z.const_data_ptr()


def test_an_operator_is_enforced_on_a_torch_that_has_no_tag_for_it():
    torch = need("torch")

    @enforce(x=db.Spec("C"))
    @torch.library.custom_op("releases::first_two", mutates_args=())
    def first_two(x: torch.Tensor) -> torch.Tensor:
        return torch.tensor([*(ctypes.c_float * 2).from_address(x.data_ptr())])

    assert first_two(torch.arange(6.0).reshape(2, 3).T).tolist() == [0, 3]
