"""Memory that would give wrong numbers or a crash."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.frameworks.natives import framework
from tests.support import aligned, need, run_child

COUNTS = {
    "jax": lambda x: x.sum(),
    "mlx": lambda x: x.sum(),
    "paddle": lambda x: x.sum(),
    "tensorflow": lambda x: need("tensorflow").reduce_sum(need("tensorflow").cast(x, "int32")),
    "torch": lambda x: x.sum(),
    "numpy": lambda x: x.sum(),
}
SCANNED = ["jax", "mlx", "paddle", "tensorflow"]


def bools(*values):
    return aligned(np.array(values, "u1")).view(bool)


@pytest.mark.parametrize("name", COUNTS)
@pytest.mark.parametrize("copy", [None, True])
def test_the_pixels_of_a_one_bit_image_count_as_one_each(name, copy):
    framework(name)
    pixels = np.array(need("PIL.Image").new("1", (2, 1), 255))
    assert pixels.view("u1").tolist() == [[255, 255]]
    assert int(COUNTS[name](db.convert(pixels, name, copy=copy))) == 2
    assert pixels.view("u1").tolist() == [[255, 255]]


@pytest.mark.parametrize("name", SCANNED)
def test_bools_are_shared_if_clean(name):
    framework(name)
    clean, unclean = bools(1, 0, 1), bools(1, 0, 2)
    assert "other than 1" in db.explain(unclean, name).reasons[0]
    with pytest.raises(db.CopyRequiredError, match="other than 1"):
        db.convert(unclean, name, copy=False)
    assert int(COUNTS[name](db.convert(db.to_dlpack(unclean), name))) == 2
    if name != "mlx":
        assert db.overlaps(db.convert(clean, name, copy=False), clean)


def test_only_a_views_own_bytes_are_scanned():
    need("paddle")
    rng = np.random.default_rng(0)
    for _ in range(300):
        memory = rng.integers(0, 2, 64, "u1")
        memory[rng.integers(64)] = 255
        shape, strides = rng.integers(1, 4, 3), rng.integers(0, 9, 3)
        view = np.lib.stride_tricks.as_strided(memory, shape, strides)
        expected = "copy" if (view > 1).any() else "share"
        assert db.explain(view.view(bool), "paddle").action == expected
        assert db.convert(view.view(bool), "paddle").astype("int32").tolist() == (view > 0).tolist()


@pytest.mark.parametrize("name", ["mlx", "paddle"])
def test_copyto_leaves_clean_bools(name):
    framework(name)
    destination = db.convert(bools(0, 0), name)
    db.copyto(destination, bools(255, 255))
    assert int(destination.sum()) == 2


def test_a_tensorflow_variable_cannot_write_to_read_only_memory(tmp_path):
    need("tensorflow")
    np.save(tmp_path / "ones.npy", np.ones((2, 64), "f"))
    code = f"""
        import tensorflow as tf
        mapped = np.load({str(tmp_path / "ones.npy")!r}, mmap_mode="r")
        variable = tf.Variable(db.convert(mapped, "tensorflow")[0])
        variable.assign_add(tf.ones(64))
        print(mapped.sum(), variable.numpy().sum())
    """
    assert run_child(code) == "128.0 128.0"


def test_a_shrunk_storage_is_refused_wherever_bytes_are_read(tmp_path):
    need("torch")
    code = f"""
        import pickle, torch
        x = torch.ones(2048, 2048)
        earlier = db.from_dlpack(x)
        x.untyped_storage().resize_(16)
        other = np.zeros((2048, 2048), "f")
        calls = [
            lambda x: db.from_dlpack(x, copy=True),
            lambda x: db.convert(x, "numpy"),
            lambda x: db.require(x, "F"),
            lambda x: db.to_dlpack(x),
            lambda x: db.copyto(other, x),
            lambda x: db.copyto(x, other),
            lambda x: db.save({str(tmp_path / "x")!r}, {{"x": x}}),
            lambda x: db.testing.assert_close(x, other),
            lambda x: pickle.dumps(db.from_dlpack(x)),
            lambda x: memoryview(db.from_dlpack(x)),
            lambda x: db.from_dlpack(x).tolist(),
            lambda x: db.abi.dltensor(x),
            db.accepts(x=db.Spec("C"))(lambda x: x),
        ]
        for call in calls:
            for source in x, earlier:
                try:
                    call(source)
                except db.InvalidTensorError as error:
                    print("resized or moved" in str(error))
                except db.BridgeError as error:  # an old torch's export notices it first
                    print(torch.__version__ < "2.13" and "out of bounds" in str(error))
        assert db.explain(x, "numpy").action == "refuse"
        assert db.convert(torch.empty(0).set_(x.untyped_storage()), "numpy").tolist() == [1] * 4
    """
    assert run_child(code).split() == ["True"] * 26


def test_a_lazy_zero_tensor_arrives_as_zeros():
    torch = need("torch")
    x = torch.tensor([1.0, -2.0], requires_grad=True)
    (first,) = torch.autograd.grad(x.abs().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    for zeros in second, torch._efficientzerotensor(2):
        assert db.convert(zeros, "numpy").tolist() == db.from_dlpack(zeros).tolist() == [0, 0]
        assert db.accepts(x=db.Spec("C"))(lambda x: x.numpy().tolist())(zeros) == [0, 0]
    assert db.explain(zeros, "numpy").action == "copy"
    with pytest.raises(db.LayoutError, match="would be lost"):
        db.copyto(zeros, x.detach())


def test_overlaps_sees_through_what_a_source_carries():
    torch, pa = need("torch"), need("pyarrow")
    x = torch.ones(4, dtype=torch.complex64, requires_grad=True)
    assert db.overlaps(x.conj(), x[1:])
    assert db.overlaps(x.conj().imag, x.detach().numpy())
    assert not db.overlaps(x.conj().imag, x.real)
    values = np.arange(4)
    column = pa.chunked_array([values[:1], values[2:]])
    assert db.overlaps(column, values[3:])
    assert not db.overlaps(column, values[1:2])
