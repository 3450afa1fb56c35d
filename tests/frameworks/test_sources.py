"""Tensors as the users of each framework have them, including those that cannot cross."""

import gc
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from tests.frameworks.calls import assert_refused, values
from tests.frameworks.natives import OTHERS, framework, make
from tests.support import need, run_child


def test_sources_whose_own_export_crashes():
    need("tensorflow"), need("paddle"), need("tvm_ffi")
    printed = run_child("""
        import paddle, tensorflow as tf, tvm_ffi

        def cleared(how):
            x = paddle.ones([3])[1:]
            getattr(x, how)()
            return x

        for x in [
            tf.constant("text"),
            tf.Variable([1.0]).handle,
            *map(cleared, ["_clear", "_clear_data", "_clear_dataptr"]),
            tvm_ffi.Tensor.__new__(tvm_ffi.Tensor),
        ]:
            try:
                db.convert(x, "numpy")
            except db.BridgeError as error:
                print(error)
    """)
    assert printed.splitlines() == [
        "DLPack has no dtype for tf.string",
        "DLPack has no dtype for tf.resource",
        *["this paddle tensor has no data: it was cleared or never initialised"] * 3,
        "this tvm_ffi tensor has no data: it was moved or never initialised",
    ]


def owning(name, array):
    """A tensor whose memory the framework allocated, and will reuse."""
    api = framework(name).api
    match name:
        case "tensorflow":
            return api.constant(array) + 0
        case "mlx":
            return api.array(array)
        case "paddle":
            return api.to_tensor(array)
        case "warp":
            return api.array(array, device="cpu")
        case "pyarrow":
            return api.array(array.tolist(), api.float32())
        case "onnxruntime":
            return framework(name).use(api.OrtValue.ortvalue_from_numpy(array))
    return api.from_dlpack(array.copy())


@pytest.mark.parametrize("name", OTHERS)
def test_an_import_outlives_its_source(name):
    def imported(value):
        return db.convert(owning(name, np.full(256, value, "f")), "numpy", copy=False)

    kept = [imported(value) for value in range(8)]
    assert len({array.ctypes.data for array in kept}) == 8
    assert [set(array.tolist()) for array in kept] == [{value} for value in range(8)]


@pytest.mark.parametrize("name", ["paddle", "warp", "pyarrow", "onnxruntime", "tvm_ffi"])
def test_an_import_lets_go_of_its_source(name):
    target, array = framework(name), np.ones(4, "f")
    alive = weakref.ref(array)
    match name:
        case "onnxruntime":
            tensor = db.from_dlpack(target.api.OrtValue.ortvalue_from_numpy(array))
        case "pyarrow":
            tensor = db.from_dlpack(target.api.Tensor.from_numpy(array))
        case _:
            tensor = db.from_dlpack(target.take(array))
    del array
    gc.collect(0)
    assert alive() is not None
    del tensor
    assert alive() is None


def test_a_tensorflow_variable_is_a_snapshot():
    tf = need("tensorflow")
    variable = tf.Variable([1.0, 2.0])
    before = db.convert(variable, "numpy")
    variable.assign_add([1, 1])
    variable[0].assign(7.0)
    assert (before.tolist(), before.flags.writeable) == ([1, 2], False)
    assert values(variable) == [7, 3]


def test_a_weak_tensorflow_tensor_is_read_only_too():
    tf = need("tensorflow")
    weak = need("tensorflow.python.framework.weak_tensor").WeakTensor.from_tensor(tf.ones(2))
    assert db.from_dlpack(weak).readonly
    assert values(weak) == [1, 1]


def test_tensorflow_values_that_cannot_cross():
    tf = need("tensorflow")
    assert_refused(tf.sparse.from_dense([0, 1]), "SparseTensor has no strided memory")
    assert_refused(tf.ragged.constant([[1], []]), "RaggedTensor has no strided memory")
    assert_refused(tf.IndexedSlices(tf.ones((1, 2)), tf.constant([0])), "IndexedSlices has no")
    assert_refused(tf.constant([1], tf.qint8), "no dtype for tf.qint8", db.DTypeError)
    with pytest.raises(db.BridgeError, match=r"outside tf\.function"):
        tf.function(lambda x: db.from_dlpack(x), autograph=False)(tf.ones(2))


def test_a_lazy_mlx_array_is_evaluated_and_then_stays():
    mx = need("mlx.core")
    x = mx.arange(4.0) * 2
    before = db.convert(x[1:], "numpy")
    x += 1
    mx.eval(x)
    assert (before.tolist(), values(x)) == ([2, 4, 6], [1, 3, 5, 7])


def test_a_traced_mlx_array_is_refused():
    mx = need("mlx.core")
    with pytest.raises(db.BridgeError, match="during function transformations"):
        mx.compile(lambda x: db.from_dlpack(x))(mx.ones(2))


def test_paddle_parameters_and_sparse_tensors():
    paddle = need("paddle")
    parameter = paddle.create_parameter([2], "float32")
    assert_refused(parameter, r"requires grad.*detach\(\)")
    assert_refused(parameter * 2, "requires grad")
    parameter.stop_gradient = True
    assert db.from_dlpack(parameter).data_ptr == parameter.data_ptr()
    assert_refused(paddle.eye(2).to_sparse_coo(2), r"sparse; pass tensor\.to_dense")
    assert_refused(paddle.eye(2).to_sparse_csr(), r"sparse; pass tensor\.to_dense")


def test_paddle_views():
    paddle = need("paddle")
    x = paddle.arange(6.0)
    assert values(x[::-2]) == [5, 3, 1]
    tensor = db.from_dlpack(x)
    x.reshape_([2, 3])
    assert (tensor.shape, tensor.device) == ((6,), (1, 0))
    assert db.from_dlpack(paddle.empty([0, 3])).shape == (0, 3)


def test_warp_vectors_and_matrices_get_axes_of_their_own():
    wp = need("warp")
    points = np.arange(12, dtype="f").reshape(4, 3)
    assert values(wp.array(points, dtype=wp.vec3, device="cpu")[::2]) == points[::2].tolist()
    records = np.zeros(3, [("tag", "u1"), ("matrix", "f", (2, 2))])
    records["matrix"] = points.reshape(3, 2, 2)
    address = records["matrix"].ctypes.data
    field = wp.array(ptr=address, dtype=wp.mat22, shape=3, strides=(17,), device="cpu")
    assert db.explain(field, "numpy").action == "copy"
    assert values(field) == records["matrix"].tolist()


def test_warp_arrays_that_cannot_cross():
    wp = need("warp")

    @wp.struct
    class Particle:
        mass: float

    with wp.ScopedDevice("cpu"):
        assert_refused(wp.zeros(2, requires_grad=True), "requires grad.*warp.clone")
        assert_refused(wp.array(dtype=float), "type annotation")
        assert_refused(wp.zeros(4)[wp.array([1, 2], dtype=int)], r"array\.contiguous\(\)")
        assert_refused(wp.zeros(4, dtype=Particle), "struct", db.DTypeError)
        assert_refused(wp.zeros(4, dtype=Particle)[::2], "struct", db.DTypeError)


def test_ort_values_that_cannot_cross():
    ort = need("onnxruntime")
    sparse = ort.SparseTensor.sparse_coo_from_numpy(
        np.array([3, 3]), np.ones(2, "f"), np.array([0, 4]), ort.OrtDevice.make("cpu", 0)
    )
    assert_refused(ort.OrtValue.ort_value_from_sparse_tensor(sparse), "only a dense tensor")


def test_session_outputs_that_cannot_cross():
    need("onnxruntime"), need("onnx")
    printed = run_child("""
        import contextlib
        import onnxruntime as ort
        from onnx import helper

        nodes = [
            helper.make_node("Constant", [], ["text"], value_strings=["a"]),
            helper.make_node("SequenceEmpty", [], ["sequence"]),
            helper.make_node("Optional", [], ["none"], type=helper.make_tensor_type_proto(1, [2])),
        ]
        outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
        graph, opset = helper.make_graph(nodes, "odd", [], outputs), helper.make_opsetid("", 21)
        model = helper.make_model(graph, opset_imports=[opset], ir_version=10)
        for value in ort.InferenceSession(model.SerializeToString()).run_with_ort_values(None, {}):
            print(db.explain(value, "numpy"))
            with contextlib.suppress(db.BridgeError):
                print(db.convert(value, "numpy"))
    """)
    assert printed.splitlines() == [
        "refuse: DLPack has no dtype for strings",
        "refuse: this OrtValue holds a seq(tensor(float)); only a dense tensor crosses",
        "refuse: this OrtValue is an empty optional, which has no data",
    ]


@pytest.mark.parametrize("name", OTHERS)
def test_only_tensorflow_and_mlx_import_as_read_only(name):
    assert db.from_dlpack(make(name)[0]).readonly == (name in ("tensorflow", "mlx"))
