"""The targets and keywords of `convert`, and `empty`, with every framework."""

import pickle

import numpy as np
import pytest

import dlpack_bridge as db
from tests.frameworks.natives import OTHERS, assert_holds, framework, make
from tests.support import aligned, need, run_child

torch, jax, jnp = need("torch"), need("jax"), need("jax.numpy")

NAMES = ("numpy", "torch", "jax", *OTHERS)
VALUES = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize("name", NAMES)
def test_a_tensor_or_its_type_is_a_target(name):
    like, source = make(name, dtype="int8")[0], VALUES.astype("f")
    for to in like, type(like):
        for result in (
            db.convert(source, to),
            db.convert(source, to=to),
            db.convert_tree([source], to)[0],
        ):
            assert type(result) is type(like)
            assert_holds(name, result, source)
        assert db.explain(source, to=to) == db.explain(source, name)


def test_other_ways_to_name_a_target():
    tf = need("tensorflow")
    kinds = {
        np.ndarray: ("np", np.float32(1)),
        torch.Tensor: ("pt", torch.nn.Parameter, torch.nn.Parameter(torch.ones(1))),
        jax.Array: ("jax.numpy", jax.Array),
        tf.Tensor: ("tf", tf.Tensor, tf.Variable(1), tf.experimental.numpy),
        db.Tensor: (db.Tensor, db.from_dlpack(b"")),
    }
    for kind, targets in kinds.items():
        for to in targets:
            result = db.convert(b"ab", to)
            assert isinstance(result, kind), to
            assert not isinstance(result, torch.nn.Parameter)
    for to, words in (np.float32, "dtype="), (dict, "no tensor type"), (None, "the target is"):
        with pytest.raises(TypeError, match=words):
            db.convert(b"ab", to)
    with pytest.raises(TypeError, match="multiple values"):
        db.convert(b"ab", VALUES, to=VALUES)
    with pytest.raises(TypeError, match="missing"):
        db.convert(b"ab", copy=True)


@pytest.mark.parametrize("name", NAMES)
def test_dtype_and_order_into_every_framework(name):
    framework(name)
    for source in VALUES.T, VALUES.T.tolist(), torch.tensor(VALUES).T:
        result = db.convert(source, name, dtype="int16", order="C")
        assert_holds(name, result, VALUES.T.astype("i2"))
        assert db.from_dlpack(result).strides == (2, 1)
    if db.explain(VALUES, name, dtype="int16", order="F").action == "refuse":
        assert name in ("tensorflow", "onnxruntime", "jax")
        with pytest.raises(db.LayoutError, match=r"only contiguous layouts|jax scrambles"):
            db.convert(VALUES, name, dtype="int16", order="F")
    else:
        result = db.from_dlpack(db.convert(VALUES, name, dtype="int16", order="F"))
        assert (result.strides, result.tolist()) == ((1, 2), VALUES.tolist())


@pytest.mark.parametrize("name", NAMES)
def test_a_cast_out_of_every_framework_and_within_it(name):
    x, values = make(name, dtype="int16")
    for to in "numpy", name:
        assert_holds(to, db.convert(x, to, dtype="float32"), values.astype("f"))
        assert db.explain(x, to, dtype="float32").action == "copy"
        with pytest.raises(db.DTypeError, match="does not fit int8"):
            db.convert(x, to, dtype="int8")
        with pytest.raises(db.CopyRequiredError):
            db.convert(x, to, dtype="float32", copy=False)


def test_narrow():
    for wide, narrow in ("i8", "i4"), ("u8", "u4"), ("f8", "f4"), ("c16", "c8"):
        assert db.convert(np.ones(2, wide), "jax", narrow=True).dtype == narrow
        assert db.convert(np.ones(2, wide), "torch", narrow=True, copy=False).itemsize == int(
            wide[1:]
        )
    assert db.convert([[1, 2]], "jax").dtype == db.convert(3, "jax").dtype == "int32"
    assert db.convert(np.ones(1, "c16"), "mlx", narrow=True).dtype == need("mlx.core").complex64
    for x in 2**31, np.array(2**31):
        with pytest.raises(db.DTypeError, match=r"2147483648 at index \(\)"):
            db.convert(x, "jax", narrow=True)
    jax.config.update("jax_enable_x64", True)
    try:
        assert db.convert(np.ones(2, "f"), "jax", dtype="float64").dtype == "float64"
        assert db.convert(np.ones(2, "f"), "jax", dtype="float64", narrow=True).dtype == "float64"
        assert db.convert(aligned([2**31]), "jax", narrow=True, copy=False).tolist() == [2**31]
        assert db.convert(0.1, "jax").item() == 0.1
    finally:
        jax.config.update("jax_enable_x64", False)
    # What was planned while x64 was on no longer holds.
    assert db.convert(np.ones(2, "f"), "jax", dtype="float64", narrow=True).dtype == "float32"
    with pytest.raises(db.DTypeError, match="x64 is off"):
        db.convert(np.ones(2, "f"), "jax", dtype="float64")


@pytest.mark.filterwarnings("error::dlpack_bridge.BridgeWarning")
def test_detach():
    paddle, warp, tf = map(need, ("paddle", "warp", "tensorflow"))
    weight = torch.nn.Parameter(torch.ones(2))
    needing = paddle.to_tensor([1.0, 1], stop_gradient=False), warp.ones(2, requires_grad=True)
    for x in weight, *needing:
        with pytest.raises(db.BridgeError, match="detach=True"):
            db.convert(x, "numpy")
        assert db.explain(x, "numpy", detach=True).action == "share"
        assert db.convert(x, "numpy", detach=True, copy=False).tolist() == [1, 1]
        assert db.convert(db.convert(x, x, detach=True), "numpy").tolist() == [1, 1]
    assert db.convert_tree({"w": weight}, "jax", detach=True)["w"].tolist() == [1, 1]
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert db.convert(weight, "numpy").ctypes.data == weight.data_ptr()
            assert db.convert(weight, "torch") is weight
    with tf.GradientTape() as tape:
        tape.watch(x := tf.ones(2))
        db.convert(x, "numpy", detach=True)
        cut = db.convert(x, "tf", detach=True) * 2
    assert tape.gradient(cut, x) is None
    assert jax.grad(lambda x: x * db.convert(x, "jax", detach=True))(3.0) == 3


def own_devices():
    tf, paddle, warp, mx = map(need, ("tensorflow", "paddle", "warp", "mlx.core"))
    warp.init()
    return [
        *(torch.device("cpu"), jax.devices()[0], jnp.ones(1).sharding, mx.cpu, mx.Device(mx.cpu)),
        *(tf.ones(1).device, "/CPU:0", "CPU:0", tf.DeviceSpec.from_string("/device:CPU:0")),
        *(tf.config.list_logical_devices()[0], tf.config.list_physical_devices()[0]),
        *(paddle.CPUPlace(), paddle.ones([1]).place, warp.get_device("cpu")),
        *(need("tvm_ffi").device("cpu"), need("pyarrow").default_cpu_memory_manager().device),
    ]


def test_a_frameworks_device_works_wherever_one_is_taken():
    for device in own_devices():
        spec = pickle.loads(pickle.dumps(db.Spec(device=device)))
        for _ in range(2):
            tensors = [
                db.from_dlpack(VALUES, device=device),
                db.require(VALUES, device=device),
                spec.require(VALUES),
                db.from_pointer(64, (0,), "int8", device=device),
                db.empty(1, device=device),
            ]
            assert {str(tensor.device) for tensor in tensors} == {"cpu"}, device
            assert db.convert(VALUES, "torch", device=device, copy=False).is_cpu


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *((torch.device("cuda", 1), "cuda:1"), (torch.device("cuda"), "cuda:0")),
        *((torch.device("mps"), "metal:0"), ("mps", "metal:0"), ("xpu:2", "oneapi:2")),
        *(("gpu:1", "cuda:1"), ("/job:localhost/replica:0/task:0/device:GPU:3", "cuda:3")),
    ],
)
def test_accelerators_by_their_frameworks_names(device, name):
    assert str(db.from_pointer(64, (0,), "int8", device=device).device) == name
    with pytest.raises(db.DeviceError):
        db.require(VALUES, device=device)


def test_torch_itself_moves_to_the_devices_that_only_it_knows():
    meta = torch.empty(1, device="meta")
    for result in (
        db.convert(VALUES, meta),
        db.convert(VALUES, "pt", device="meta"),
        db.empty((2, 3), like=meta),
    ):
        assert (result.is_meta, result.shape) == (True, (2, 3))
    assert db.convert(meta, meta) is meta
    assert db.explain(VALUES, meta, copy=False).action == "refuse"
    assert db.convert(torch.ones(1, requires_grad=True), meta).grad_fn is not None


def test_a_plan_for_mps_narrows_float64_or_refuses(monkeypatch):
    if not torch.backends.mps.is_available():
        assert db.explain([1.0], "torch", device="mps").action == "refuse"
        with pytest.raises(db.DeviceError, match="metal:0"):
            db.convert([1.0], "torch", device="mps")
    monkeypatch.setattr(torch.mps, "is_available", lambda: True, raising=False)
    assert db.explain(VALUES, "torch", device="mps", narrow=True).reasons[:2] == (
        "torch lacks float64, so it is narrowed to float32",
        "the tensor is on cpu, and metal:0 was asked for",
    )


def test_where_a_jax_result_lies():
    printed = run_child(
        """
        import jax, jax.numpy as jnp, ml_dtypes
        from tests.support import aligned
        first, second = jax.devices()
        array = aligned(np.arange(4, dtype="f"))
        on_second = jax.device_put(array, second)
        sharding = jax.sharding.NamedSharding(
            jax.sharding.Mesh(np.array([first, second]), "i"), jax.sharding.PartitionSpec("i"))
        spread = jax.device_put(array, sharding)

        def where(*results):
            assert all(x.astype("f").tolist() == array.tolist() for x in results)
            print(*{(*sorted(d.id for d in x.devices()), x.committed) for x in results})

        small = array.astype(ml_dtypes.int4)
        where(*(db.convert(x, "jax") for x in (array, [0, 1, 2, 3], small, jnp.array(array))),
              db.convert(array, spread), db.convert(array, jnp.ones(1), copy=False))
        where(db.convert(array, "jax", device="cpu"), db.convert(spread, "jax", device=first),
              db.convert(on_second, "jax", device=first, copy=False))
        where(db.convert(array, on_second, copy=False), db.convert(small, "jax", device=second),
              db.convert(on_second, "jax", dtype="int8"), db.convert(on_second, "jax", copy=True),
              db.convert(jnp.array(array), "jax", device="cpu:1"), db.convert(spread, on_second))
        with jax.default_device(second):
            where(db.convert(array, "jax"), jnp.asarray(array))
        where(db.convert(spread, "jax", dtype="float16"), db.convert(array, "jax", device=sharding),
              db.convert(on_second, "jax", device=sharding))
        assert db.convert(spread, "jax", device=sharding) is db.convert(spread, spread) is spread
        assert (db.convert(array, "jax") + spread).sharding == sharding
        assert db.empty(2, like=on_second).devices() == {second}
        assert db.convert(jnp.asarray(2.0), "jax", device=second).weak_type
        assert db.convert(on_second, array, copy=False).tolist() == array.tolist()
        print(db.explain(spread * 100, "jax", dtype="int8").action)
        for attempt in dict(dtype="int8"), dict(device="cpu:2"):
            try:
                db.convert(spread * 100, "jax", **attempt)
            except db.BridgeError as error:
                print(str(error)[:29])
        """,
        env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"},
    )
    assert printed.splitlines() == [
        *("(0, False)", "(0, True)", "(1, True)", "(1, False)", "(0, 1, True)", "copy"),
        *("the value 200.0 at index (2,)", "this JAX has no device cpu:2"),
    ]


@pytest.mark.parametrize("name", NAMES)
def test_empty_is_like_its_example(name):
    like = make(name, dtype="int16")[0]
    for dtype, expected in (None, "int16"), ("float32", "float32"):
        result = db.empty((2, 3), dtype, like=like)
        tensor = db.from_dlpack(result)
        assert (type(result), tensor.dtype, tensor.strides) == (type(like), expected, (3, 1))


def test_empty():
    plain = db.empty(3)
    assert (type(plain), plain.dtype, plain.shape, plain.readonly) == (
        db.Tensor,
        "float32",
        (3,),
        False,
    )
    for like in None, VALUES, torch.ones(1, requires_grad=True), "torch":
        result = db.empty(np.array([2, 3, 4, 5]), like=like, order="channels_last")
        assert db.require(result, writable=True).strides == (60, 1, 15, 3)
        assert db.from_dlpack(db.empty((), "bool", like=like, order="dense")).item() is False
    assert db.empty((0, 2), "int4").shape == (0, 2)
    assert jax.jit(lambda x: db.empty(2, like=x))(jnp.ones(1, "int8")).dtype == "int8"
    refusals = [
        (ValueError, (-1,), {}),
        (TypeError, 1.5, {}),
        (ValueError, 3, {"order": "channels_last"}),
        (db.DTypeError, 3, {"dtype": "float64", "like": "jax"}),
        (db.LayoutError, (2, 2), {"order": "F", "like": "tensorflow"}),
        (db.DeviceError, 3, {"device": "vulkan"}),
        (MemoryError, 2**60, {}),
        (MemoryError, 2**60, {"like": "torch"}),
    ]
    for error, shape, keywords in refusals:
        with pytest.raises(error):
            db.empty(shape, **keywords)


def test_the_copies_that_a_framework_makes_for_us_are_tracked():
    mx, ml_dtypes = need("mlx.core"), need("ml_dtypes")
    weight, array = torch.ones(2, 3, requires_grad=True), aligned(np.ones(6, "f"))
    calls = [
        lambda: db.convert(array, "mlx"),
        lambda: db.convert(array, "mlx", copy=True),
        lambda: db.convert(mx.ones(6), "mlx", copy=True),
        lambda: db.convert(aligned(np.ones(24, ml_dtypes.int4)), "jax"),
        lambda: db.convert(torch.ones(6)._neg_view(), "numpy"),
        lambda: db.convert(weight, "torch", copy=True),
        lambda: db.convert(weight, "torch", order="F"),
        lambda: db.convert(weight, "torch", dtype="int32"),
        lambda: db.accepts(x=db.Spec("F"))(lambda x: x)(weight),
    ]
    for number, call in enumerate(calls):
        call()
        with db.track_copies() as copies:
            call()
            db.convert(array, "torch"), db.convert(weight, "torch")
            db.convert(array, "jax", copy=False)
        assert [(copy.nbytes, copy.filename) for copy in copies] == [(24, __file__)], number
