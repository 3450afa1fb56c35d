"""From and to every framework, and through PyTorch's DataLoader."""

import functools
import gc
import itertools
import multiprocessing
import pickle

import numpy as np
import pytest

import dlpack_bridge as db
from tests.frameworks.natives import OTHERS, assert_holds, framework, make
from tests.sharing.programs import (
    KIB,
    METHODS,
    MIB,
    PATIENCE,
    as_a_program,
    batch,
    bytes_in_use,
    churn,
    is_intact,
    linux_only,
    sent,
    set_grace,
)
from tests.support import need

pytestmark = linux_only
NAMES = ("numpy", "torch", "jax", *OTHERS)


@pytest.fixture(scope="module")
def through_a_worker():
    """The worker sends back a new copy, so the values have been read in another process."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield lambda tree: pool.apply_async(shared_anew, [tree]).get(PATIENCE)


def shared_anew(tree):
    return db.share(pickle.loads(pickle.dumps(tree)))


@pytest.mark.parametrize("source", NAMES)
def test_from_each_framework_to_each(source, through_a_worker):
    x, values = make(source)
    received = through_a_worker(db.share({"x": x}))
    for target in NAMES:
        framework(target)
        assert_holds(target, db.convert_tree(received, target)["x"], values)


def test_every_dtype_of_pytorch_keeps_its_bits_and_its_strides(through_a_worker):
    torch = need("torch")
    names = (
        "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
    )
    names += " complex64 complex128 float8_e4m3fn float8_e5m2"
    values = torch.arange(120).reshape(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tree = {name: values.to(getattr(torch, name)) for name in names.split()}
    received = db.convert_tree(through_a_worker(db.share(tree)), "torch", copy=False)
    for name, x in tree.items():
        assert (received[name].dtype, received[name].stride()) == (x.dtype, x.stride())
        assert torch.equal(*(each.contiguous().view(torch.uint8) for each in (received[name], x)))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "mlx"])
def test_any_frameworks_view_is_not_copied_again_and_keeps_the_block(name):
    framework(name)
    values = np.arange(256, dtype="float32").reshape(16, 16)
    shared = db.share(values)
    address, view = shared.data_ptr, db.convert(shared, name, copy=False)
    del shared
    churn(KIB)
    assert sent(db.share(view)).data_ptr == address
    assert_holds(name, view, values)


@pytest.mark.parametrize("name", NAMES)
def test_empty_is_in_shared_memory_or_is_refused(name):
    framework(name)
    if name == "mlx":
        with pytest.raises(db.BridgeError, match="would not be in shared memory"):
            db.empty((4, 4), like=name, shared=True)
    else:
        out = db.empty((4, 4), like=name, shared=True)
        assert db.share(out).data_ptr == db.from_dlpack(out).data_ptr


def test_an_immutable_frameworks_view_travels_as_read_only():
    need("jax")
    array = db.convert(db.share(np.ones(4, "float32")), "jax", assume_no_writes=True)
    assert sent(db.share(array)).readonly


def test_jax_gets_a_copy_of_memory_that_another_process_could_change():
    need("jax")
    shared = db.share(np.ones(4, "float32"))
    assert not db.overlaps(db.convert(shared, "jax"), shared)


def test_what_a_tensor_carries_is_refused_or_resolved():
    torch = need("torch")
    weight = torch.ones(2, requires_grad=True)
    with pytest.raises(db.BridgeError, match=r"^at obj\['w'\]: .*detach=True"):
        db.share({"w": weight})
    assert db.share({"w": weight}, detach=True)["w"].tolist() == [1, 1]
    view = db.convert(db.share(np.array([1 + 2j])), "torch")
    assert db.share(view.conj()).tolist() == [1 - 2j]
    with pytest.raises(db.BridgeError, match="to_dense"):
        db.share([torch.eye(2).to_sparse()])


def test_a_result_holds_the_block_and_not_the_framework_tensor():
    torch = need("torch")
    x = db.empty(4, like="torch", shared=True).fill_(3)
    shared = db.share(x)
    x.share_memory_().zero_()  # which moves it into memory of PyTorch's own
    gc.collect()
    assert torch.equal(db.convert(shared, "torch"), torch.full((4,), 3.0))


def test_columns_are_leaves():
    pandas, arrow = need("pandas"), need("pyarrow")
    tree = [pandas.Series([1, 2]), arrow.chunked_array([[1.5], [2.5]])]
    assert [x.tolist() for x in db.share(tree, dtype="float32")] == [[1, 2], [1.5, 2.5]]


def test_under_torch_compile():
    torch = need("torch")
    compiled = torch.compile(lambda x: db.share({"x": x + 1}), backend="eager")
    assert compiled(torch.zeros(2))["x"].tolist() == [1, 1]


def collate(nbytes, numbers):
    return db.share(batch(numbers[0], nbytes))


def loader_for(method, count, nbytes=MIB, **keywords):
    loader, collate_fn = need("torch").utils.data.DataLoader, functools.partial(collate, nbytes)
    return loader(range(count), collate_fn=collate_fn, multiprocessing_context=method, **keywords)


@pytest.mark.parametrize("method", METHODS)
@as_a_program(shm=64 * MIB)
def test_a_data_loader_in_docker(method):
    loader = loader_for(method, 100, num_workers=1, persistent_workers=True)
    for _ in range(2):
        batches = (db.convert_tree(each, "torch", copy=False) for each in loader)
        assert [each["number"] for each in batches if is_intact(each)] == [*range(100)]
    assert bytes_in_use() < 8 * MIB


@as_a_program(shm=64 * MIB)
def test_a_data_loader_that_needs_more_names_the_cure():
    loader = loader_for("fork", 100, 10 * MIB, num_workers=1)
    with pytest.raises(db.BridgeError, match="--shm-size"):
        list(loader)


@as_a_program(shm=64 * MIB)
def test_a_data_loader_that_is_left_early_for_50_epochs():
    set_grace(0.05)  # the epochs strand more than there is room for
    loader = loader_for("fork", 100, num_workers=2)
    kept = []
    for epoch in range(50):
        batches = [*itertools.islice(loader, 3)]
        assert [each["number"] for each in batches if is_intact(each)] == [0, 1, 2]
        if epoch % 10 == 0:
            kept.append(batches[0])
    assert all(map(is_intact, kept))
    assert bytes_in_use() < 48 * MIB
