"""convert and explain between NumPy, PyTorch and JAX, with the frameworks as the oracle."""

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge._adapters import jax as jax_adapter
from dlpack_bridge.conformance import Forged, inspect
from tests.exchange import agreement
from tests.frameworks.natives import dtype_or_skip, jax_with_permuted_arrays
from tests.support import aligned, element_strides, need, read_only, run_child, since

torch, jax, jnp, ml_dtypes = map(need, ["torch", "jax", "jax.numpy", "ml_dtypes"])
JAX_PERMUTES = jax_with_permuted_arrays() == "is right"

VIEWS = {
    "contiguous": lambda a: a,
    "permuted": lambda a: a.transpose(2, 0, 1),
    "stepped": lambda a: a[:, :, ::2],
    "offset": lambda a: a.reshape(-1)[1:],
    "reversed": lambda a: a[::-1],
    "unused_negative": lambda a: a[:1][::-1],
    "broadcast": lambda a: np.lib.stride_tricks.as_strided(a, (3, 4), (0, 4)),
    "window": lambda a: np.lib.stride_tricks.as_strided(a, (3, 4), (4, 4)),
    "scalar": lambda a: a[0, 0, 0, ...],
    "empty": lambda a: read_only(a[:0, ::-1]),
    "read_only": read_only,
}
COPIED = {
    "numpy": set(),
    "torch": {"reversed", "read_only"},
    "jax": {"stepped", "offset", "reversed", "broadcast", "window"},
}
if not JAX_PERMUTES:
    COPIED["jax"].add("permuted")


def address(x):
    if isinstance(x, np.ndarray):
        return x.ctypes.data
    return x.data_ptr() if isinstance(x, torch.Tensor) else x.unsafe_buffer_pointer()


def sharing(to):
    """The `copy` under which it shares memory that can change."""
    return False if to == "jax" else None


def assert_copied(x, to, expected, words):
    plan = db.explain(x, to)
    assert plan.action == "copy"
    assert words in str(plan)
    assert db.convert(x, to).tolist() == expected
    assert db.explain(x, to, copy=False).action == "refuse"
    with pytest.raises(db.CopyRequiredError, match="copy=None"):
        db.convert(x, to, copy=False)


@pytest.mark.parametrize("to", COPIED)
@pytest.mark.parametrize("name", VIEWS)
def test_layouts(name, to):
    array = VIEWS[name](aligned(np.arange(24, dtype=np.float32).reshape(2, 3, 4)))
    result = db.convert(array, to)
    assert (result + 1).tolist() == (array + 1).tolist()
    assert tuple(result.shape) == array.shape
    if name in COPIED[to]:
        assert_copied(array, to, array.tolist(), to)
    else:
        copy = sharing(to)
        assert db.explain(array, to, copy=copy).action == "share"
        assert not array.size or address(db.convert(array, to, copy=copy)) == address(array)
        assert (db.convert(array, to, copy=copy) + 1).tolist() == (array + 1).tolist()
    assert db.explain(array, to, copy=True).action == "copy"
    assert address(db.convert(array, to, copy=True)) != address(array)


@pytest.mark.parametrize("to", COPIED)
@pytest.mark.parametrize("source", COPIED)
@pytest.mark.parametrize(
    "dtype",
    [
        *("bool", "uint8", "int16", "uint32", "float16", "float32", "complex64", "bfloat16"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    ],
)
def test_dtypes_are_shared_in_every_direction(dtype, source, to):
    array = aligned(np.array([1, 2, 4]).astype(dtype_or_skip(dtype)))
    x = {
        "numpy": lambda: array,
        "torch": lambda: torch.tensor([1, 2, 4]).to(getattr(torch, dtype)),
        "jax": lambda: jnp.array(array),
    }[source]()
    result = db.convert(x, to, copy=False, assume_no_writes=True)
    assert str(result.dtype).removeprefix("torch.") == dtype
    assert (result.tolist(), address(result)) == (array.tolist(), address(x))


def test_a_copy_keeps_the_dim_order():
    array = np.zeros((4, 5, 6), np.float32).transpose(2, 0, 1)[:, ::-1]
    assert db.convert(array, "torch").stride() == (1, 30, 6)
    assert inspect(db.convert(array, "jax")).strides == (20, 5, 1)


@pytest.mark.parametrize(
    ("shape", "strides", "arrives"),
    [((1,), (3,), (1,)), ((1024, 1), (1, 1024), (1, 1024)), ((1, 77), (77, 1), (77, 1))],
)
def test_size_one_strides(shape, strides, arrives):
    forged = Forged(shape=shape, strides=strides)
    assert db.convert(forged, "torch").stride() == arrives
    assert element_strides(db.convert(forged, "numpy")) == arrives
    assert {address(db.convert(forged, to, copy=sharing(to))) for to in COPIED} == {forged.data}


@pytest.mark.parametrize("to", COPIED)
@pytest.mark.parametrize("stride", [2**63 - 1, -(2**63), -5])
def test_an_unused_stride_never_costs_a_copy(to, stride):
    forged = Forged(shape=(1, 3), strides=(stride, 1))
    result = db.convert(forged, to, copy=False)
    assert (result * 1).T.tolist() == forged.memory[:12].view("f").reshape(3, 1).tolist()


@pytest.mark.parametrize("to", COPIED)
def test_bare_capsules_are_shared_and_explain_leaves_them(to):
    forged = Forged(byte_offset=64)
    capsule = forged.capsule()
    assert db.explain(capsule, to, copy=sharing(to)).action == "share"
    assert address(db.convert(capsule, to, copy=sharing(to))) == forged.data + 64


def test_what_kills_pytorch_is_copied(tmp_path):
    np.arange(4.0).tofile(tmp_path / "values")
    code = f"""
        print(db.convert(np.arange(3.0)[::-1], "torch").tolist())
        mapped = np.memmap({str(tmp_path / "values")!r}, "f8", "r")
        print(db.convert(mapped, "torch").zero_().tolist(), mapped.tolist())
        print(db.convert(mapped, "torch", assume_no_writes=True).data_ptr() == mapped.ctypes.data)
        from tests.support import aligned
        odd = db.convert(aligned(np.ones(1027, "c16"), 8), "torch")
        print((odd + odd).sum().item(), odd[::2].clone().shape[0], odd.fill_(1).data_ptr() % 16)
    """
    assert run_child(code).splitlines() == [
        "[2.0, 1.0, 0.0]",
        "[0.0, 0.0, 0.0, 0.0] [0.0, 1.0, 2.0, 3.0]",
        "True",
        "(2054+0j) 514 0",
    ]


def test_jax_arrays_are_read_only():
    array = jnp.arange(3.0)
    assert db.from_dlpack(array).readonly
    assert not db.convert(array, "numpy").flags.writeable
    assert_copied(array, "torch", [0, 1, 2], "assume_no_writes=True")
    db.convert(array, "torch").zero_()
    assert array.tolist() == [0, 1, 2]
    assert address(db.convert(array, "torch", assume_no_writes=True)) == address(array)


def test_jax_never_narrows():
    array = aligned(np.array([2**40 + 5]))
    with pytest.raises(db.DTypeError, match=r"jax_enable_x64.*cast"):
        db.convert(array, "jax")
    assert db.explain(array, "jax").action == "refuse"
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
        result = db.convert(array, "jax", copy=False)
        assert (result.tolist(), address(result)) == ([2**40 + 5], address(array))


@pytest.mark.parametrize("has_direct_import", [True, False])
def test_jax_gets_what_its_public_call_would_give(has_direct_import, monkeypatch):
    adapter = type(jax_adapter.ADAPTER)()
    assert adapter._direct_import() is not None
    with monkeypatch.context() as patch:
        if not has_direct_import:
            patch.setattr(jax_adapter.Private, "from_capsule", None)
            patch.setattr(jax_adapter.Private, "old_from_capsule", None)
            assert adapter._direct_import() is None
        target = adapter._target[1]
    array = aligned(np.arange(6, dtype="f").reshape(2, 3))
    array = array if jax_with_permuted_arrays() == "fails" else array.T
    ours, public = target.deliver(db.from_dlpack(array)), jnp.from_dlpack(array)
    for view in type, address, lambda x: inspect(x).strides, lambda x: x.tolist():
        assert view(ours) == view(public)
    for attribute in "aval", "sharding", "committed":
        assert getattr(ours, attribute) == getattr(public, attribute)


def test_jax_values_without_memory():
    with pytest.raises(db.BridgeError, match="traced"):
        jax.jit(db.from_dlpack)(jnp.ones(2))
    with pytest.raises(db.DTypeError, match="key_data"):
        db.from_dlpack(jax.random.key(0))
    gone = jnp.ones(2)
    gone.delete()
    with pytest.raises(db.BridgeError, match="deleted"):
        db.from_dlpack(gone)


def test_jax_arrays_on_several_host_devices():
    code = """
        import jax
        from jax.sharding import NamedSharding, PartitionSpec
        mesh = jax.make_mesh((2,), ("x",))
        spread = jax.device_put(np.arange(4), NamedSharding(mesh, PartitionSpec("x")))
        print(db.explain(spread, "numpy").action, db.convert(spread, "numpy").tolist())
        second = jax.device_put(np.arange(4), jax.devices()[1])
        print(db.explain(second, "numpy").action, db.convert(second, "jax").tolist())
    """
    two = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    output = run_child(code, env=two)
    assert output.splitlines() == ["copy [0, 1, 2, 3]", "share [0, 1, 2, 3]"]


@pytest.mark.parametrize("subclass", [torch.Tensor, type("Subclass", (torch.Tensor,), {})])
def test_pending_negation_and_conjugation_are_resolved(subclass):
    z = torch.tensor([1 + 2j]).as_subclass(subclass)
    assert_copied(z.conj().imag, "numpy", [-2], "negation")
    assert_copied(z.conj(), "numpy", [1 - 2j], "conjugation")
    assert np.asarray(db.from_dlpack(z.conj())).tolist() == [1 - 2j]


def freed_view(offset):
    base = torch.zeros(offset + 4)
    view = base[offset:]
    base.untyped_storage().resize_(0)
    return view


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(3)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.ones(2, requires_grad=True), r"detach\(\)"),
        (lambda: torch.nn.Parameter(torch.ones(2)), r"detach\(\)"),
        (lambda: torch.eye(2).to_sparse(), "sparse_coo"),
        (lambda: torch.eye(2).to_sparse_csr(), "sparse_csr"),
        (lambda: torch.eye(2).to_mkldnn(), "mkldnn"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "quantized"),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "nested"),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (3,)), "wraps"),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (3,), (1,), 5), "wraps"),
        (lambda: torch.empty(2, dtype=torch.uint3), "uint3"),
        (lambda: torch.empty(2, dtype=torch.bits8), "bits8"),
        (fake, "fake"),
        (lambda: freed_view(0), "freed"),
        (lambda: freed_view(1), "freed"),
        (lambda: freed_view(2**24), "freed"),
    ],
)
def test_torch_tensors_that_cannot_be_shared(make, words):
    tensor = make()
    for call in db.from_dlpack, db.to_dlpack, db.require, lambda x: db.convert(x, "numpy"):
        with pytest.raises(db.BridgeError, match=words):
            call(tensor)
    assert db.explain(tensor, "numpy").action == "refuse"


@pytest.mark.parametrize("transform", ["vmap", "grad", "functionalize"])
def test_a_tensor_inside_a_transform_is_refused(transform):
    with pytest.raises(
        db.BridgeError, match="requires grad" if transform == "grad" else "inside a"
    ):
        getattr(torch.func, transform)(db.from_dlpack)(torch.ones(2, 3))


def test_torch_subclasses():
    frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    assert address(db.convert(frozen, "numpy")) == frozen.data_ptr()

    class Doubled(torch.Tensor):
        def __dlpack__(self, **keywords):
            return (2 * self.as_subclass(torch.Tensor)).__dlpack__(**keywords)

    assert db.convert(torch.ones(2).as_subclass(Doubled), "numpy").tolist() == [2, 2]


def test_a_subclass_that_intercepts_its_export_is_honoured_and_still_guarded():
    class Intercepting(torch.Tensor):
        exports = 0

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            cls.exports += function is torch.Tensor.__dlpack__
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.tensor([1 + 2j]).as_subclass(Intercepting)
    assert (address(db.convert(x, "numpy")), Intercepting.exports) == (x.data_ptr(), 1)
    assert db.convert(x.conj().imag, "numpy").tolist() == [-2]
    assert db.convert(x.conj(), "numpy").tolist() == [1 - 2j]
    with pytest.raises(db.BridgeError, match="requires grad"):
        db.convert(x.requires_grad_(), "numpy")
    assert db.accepts(x=db.Spec("C"))(lambda x: x)(x) is x


def test_what_an_adapter_unwraps_is_guarded_by_its_own():
    db.register(type("Box", (agreement.Box,), {"name": "open_box", **agreement.ANYTHING}))
    negated = torch.tensor([1 + 2j]).conj().imag
    assert db.convert(agreement.Boxed(negated), "numpy").tolist() == [-2]
    assert db.from_dlpack(agreement.Boxed(jnp.ones(2))).readonly
    tracked = agreement.Boxed(torch.ones(2, 3, requires_grad=True))
    with pytest.raises(db.BridgeError, match="requires grad"):
        db.accepts(x=db.Spec("F"))(lambda x: x)(tracked)


@pytest.mark.parametrize("truth", [True, 1, np.True_, "yes"])
def test_any_true_value_assumes_no_writes(truth):
    source = read_only(np.ones(3))
    assert db.explain(source, "torch", assume_no_writes=truth).action == "share"
    assert address(db.convert(source, "torch", assume_no_writes=truth)) == address(source)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_import_outlives_a_deleted_or_donated_jax_array(dtype):
    deleted, donated = jnp.ones(1024, dtype) * 2, jnp.ones(1024, dtype) * 3
    arrays = [db.convert(x, "numpy") for x in (deleted, donated)]
    deleted.delete()
    jax.jit(lambda x: x + 1, donate_argnums=0)(donated).block_until_ready()
    others = [jnp.zeros(1024, dtype) + 7 for _ in range(8)]
    jax.block_until_ready(others)
    assert [set(array.tolist()) for array in arrays] == [{2}, {3}]


def test_a_copy_that_the_framework_fails_to_make_is_refused():
    with pytest.raises(db.BridgeError, match=r"pending negation.*copy failed"):
        db.from_dlpack(torch._neg_view(torch.ones(2, dtype=torch.bool)))


def test_our_view_keeps_its_own_shape():
    source = torch.zeros(2, 3)
    tensor = db.from_dlpack(source)
    source.t_()
    for _ in range(5):
        source.unsqueeze_(0)
    assert (tensor.shape, inspect(tensor).strides) == ((2, 3), (3, 1))


@pytest.mark.parametrize("subclass", [torch.Tensor, type("Subclass", (torch.Tensor,), {})])
@pytest.mark.parametrize("rebind", [lambda x: x.set_(), lambda x: setattr(x, "data", x[:1] + 1)])
def test_our_view_keeps_the_storage_when_its_tensor_gets_another(subclass, rebind):
    source = torch.Tensor._make_subclass(subclass, torch.arange(4.0))
    storage = torch.multiprocessing.reductions.StorageWeakRef(source.untyped_storage())
    array = db.convert(source, "numpy")
    rebind(source)
    assert not storage.expired()
    assert array.tolist() == [0, 1, 2, 3]
    del array
    assert storage.expired()


FLOAT4 = np.array([[0.5, 1, 1.5, 2], [3, 4, 6, -1], [-6, 0, 2, 1]])
PAIRS = [[0x21, 0x43], [0x65, 0xA7], [0x0F, 0x24]]


def test_float4_between_its_three_encodings():
    since("torch", 2, 8)
    padded = FLOAT4.astype(ml_dtypes.float4_e2m1fn)
    packed = jnp.asarray(padded)
    pairs = torch.tensor(PAIRS, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    for source in padded, packed, pairs, np.asfortranarray(padded):
        for to in "numpy", "jax":
            result = db.convert(source, to)
            assert (result.dtype, result.astype("f").tolist()) == (padded.dtype, FLOAT4.tolist())
        assert db.convert(source, "torch").view(torch.uint8).tolist() == PAIRS
    assert address(db.convert(packed, "torch", assume_no_writes=True)) == inspect(packed).data
    assert db.convert(pairs.t(), "numpy")[0].astype("f").tolist() == [0.5, 1, 3, 4, -6, 0]
    odd = jnp.asarray(padded[:, :3])
    assert db.convert(odd, "numpy").astype("f").tolist() == FLOAT4[:, :3].tolist()
    with pytest.raises(db.DTypeError, match="even"):
        db.convert(odd, "torch")


@pytest.mark.parametrize("name", ["int4", "uint4", "int2"])
def test_small_integers(name):
    if name != "uint4":
        since("torch", 2, 6)
    values = [1, 0, 15, 7] if name == "uint4" else [1, 0, -2, -1]
    in_bytes = torch.tensor(values, dtype=torch.int8).view(getattr(torch, name))
    padded = np.array(values, getattr(ml_dtypes, name))
    for source in in_bytes, padded, jnp.asarray(padded):
        for to in "numpy", "jax":
            result = db.convert(source, to)
            assert (str(result.dtype), result.astype("i").tolist()) == (name, values)
        assert db.convert(source, "torch").dtype == in_bytes.dtype
    assert address(db.convert(in_bytes, "numpy")) == in_bytes.data_ptr()


def test_float6_is_unpacked():
    since("ml_dtypes", 0, 5)
    codes = [1, 63, 32, 17, 5]
    forged = Forged(dtype=(15, 6, 1), shape=(5,), strides=(1,))
    packed = sum(code << 6 * at for at, code in enumerate(codes))
    forged.memory[:4] = list(packed.to_bytes(4, "little"))
    assert db.convert(forged, "numpy").view("u1").tolist() == codes


@pytest.mark.parametrize(
    ("dtype", "to"),
    [((2, 32, 4), "numpy"), ((3, 64, 1), "numpy"), ((7, 8, 1), "torch"), ((5, 32, 1), "jax")],
)
def test_dtypes_that_the_target_lacks(dtype, to):
    with pytest.raises(db.DTypeError, match=f"{to} cannot represent"):
        db.convert(Forged(dtype=dtype), to)


@pytest.mark.parametrize("to", ["torch", "jax"])
def test_a_device_that_the_framework_lacks(to):
    if to == "jax" and jax.default_backend() != "cpu":
        pytest.skip("this JAX has a GPU")
    elsewhere = db.from_pointer(4096, (0,), "float32", device="cuda:63")
    assert db.explain(elsewhere, to, stream=-1).action == "refuse"
    with pytest.raises(db.DeviceError, match="cuda:63"):
        db.convert(elsewhere, to, stream=-1)


def test_targets():
    assert isinstance(db.convert(b"a", jnp), jax.Array)
    assert isinstance(db.convert(b"a", np), np.ndarray)
    with pytest.raises(ValueError, match=r"unknown target 'pytorch'.*torch"):
        db.convert(b"a", "pytorch")
    for not_a_target in 3, []:
        with pytest.raises(TypeError):
            db.convert(b"a", not_a_target)
