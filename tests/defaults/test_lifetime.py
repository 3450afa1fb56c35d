"""A result holds its source's memory, wherever the source moves, and nothing else."""

import gc
import sys
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need, run_child

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a storage is frozen")
TRASH_FREED_MEMORY = {"MALLOC_PERTURB_": "165"}
DOORS = {
    "numpy": lambda x: db.convert(x, "numpy", detach=True),
    "torch": lambda x: db.convert(db.convert(x, db.Tensor, detach=True), "torch"),
    "jax": lambda x: db.convert(x, need("jax"), detach=True, copy=False),
    "tensor": lambda x: db.convert(x, db.Tensor, detach=True),
    "tree": lambda x: db.convert_tree([x], "numpy", detach=True)[0],
}
each_door = pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)


@each_door
@pytest.mark.parametrize("kind", ["plain", "subclass", "own export"])
def test_a_result_keeps_no_graph(door, kind):
    torch = need("torch")
    members = {"__dlpack__": lambda x, **keywords: torch.Tensor.__dlpack__(x.detach(), **keywords)}
    cls = type("Subclass", (torch.Tensor,), members if kind == "own export" else {})
    activation = np.ones(16, "f")
    saved = weakref.ref(activation)
    loss = torch.ones(16, requires_grad=True) * torch.from_numpy(activation)
    result = door(loss if kind == "plain" else loss.as_subclass(cls))
    del activation, loss
    gc.collect()
    assert saved() is None
    assert result.tolist() == [1] * 16


@each_door
def test_a_result_keeps_no_gradient_or_attribute(door):
    torch = need("torch")
    x = torch.nn.Parameter(torch.ones(16))
    gradient = np.ones(16, "f")
    x.grad = torch.from_numpy(gradient)
    x.cache = result = door(x)
    alive = weakref.ref(x), weakref.ref(gradient)
    del x, gradient
    assert [each() is None for each in alive] == [True, True]
    assert result.tolist() == [1] * 16


def test_a_tensor_that_keeps_its_own_array_is_freed_with_its_bytes():
    array = np.ones(3, "f")
    x = need("torch").from_numpy(array)
    x.cache = db.convert(x, "numpy")
    alive = weakref.ref(x), weakref.ref(array)
    del x, array
    assert [each() is None for each in alive] == [True, True]


@pytest.mark.parametrize(
    "make",
    [
        lambda: need("paddle").to_tensor([1.0], stop_gradient=False) * 2,
        lambda: need("tensorflow").ones(1) * 2,
    ],
)
def test_a_result_keeps_no_tensor_of_paddle_or_tensorflow(make):
    x = make()
    x.cache = result = db.convert(x, "numpy", detach=True)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None
    assert result.tolist() == [2]


def test_a_kept_gradient_is_not_accumulated_into():
    torch, kept = need("torch"), []
    x = torch.ones(3, requires_grad=True)
    y = x * 1
    first, second = y * 2, y * 3
    second.grad_fn.register_hook(lambda given, _: kept.append(db.convert(given[0], "numpy")))
    (first + second).sum().backward()
    assert kept[0].tolist() == [3, 3, 3]


@on_linux
@pytest.mark.parametrize(
    "move",
    [
        "x.resize_(2 * count)",
        "torch.cat([torch.zeros(count)] * 2, out=x.resize_(0))",
        "x.untyped_storage().resize_(0)",
        "x.share_memory_()",
        "queue = torch.multiprocessing.Queue(); queue.put(x); queue.get()",
        "x.data = torch.zeros(1)",
    ],
)
def test_no_move_of_a_large_storage_frees_it_under_a_sharer(move):
    need("torch"), need("jax")
    code = f"""
        import pickle, torch
        count = 10_000_000
        def from_pointer(x):
            return db.from_pointer(x.data_ptr(), x.shape, "float32", owner=x).numpy()
        def out_of_band(x):
            buffers = []
            text = pickle.dumps(db.from_dlpack(x), 5, buffer_callback=buffers.append)
            return pickle.loads(text, buffers=buffers)
        def through_cffi(x):
            pointer = db.abi.dltensor(x)
            address = int(db.abi.ffi.cast("uintptr_t", pointer.data))
            return db.from_pointer(address, x.shape, "float32", owner=pointer)
        doors = [
            lambda x: db.convert(x, "numpy"),
            lambda x: db.convert(db.from_dlpack(x[1:]), "torch"),
            lambda x: db.convert(x, "jax", copy=False),
            db.to_dlpack,
            lambda x: memoryview(db.require(x, "C")),
            lambda x: np.from_dlpack(db.from_dlpack(x)),
            from_pointer,
            out_of_band,
            through_cffi,
        ]
        for door in doors:
            x = torch.ones(count)
            sharer = door(x)
            {move}
            del x
            values = db.convert(sharer, "numpy")
            print(values.min() == values.max() == 1)
    """
    assert run_child(code).split() == ["True"] * 9


@on_linux
def test_every_ordinary_storage_survives_shared_memory(tmp_path):
    need("torch")
    code = f"""
        import torch
        path, count = {str(tmp_path / "x.pt")!r}, 10_000_000
        torch.save(torch.ones(count), path)
        makers = [
            lambda: torch.from_numpy(np.ones(count, "f")),
            lambda: db.convert(np.ones(count, "f"), "torch"),
            lambda: torch.load(path, weights_only=True),
            lambda: torch.load(path, mmap=True, weights_only=True),
            lambda: torch.nn.Parameter(torch.ones(count), requires_grad=False),
            lambda: torch.ones(count).as_subclass(type("Subclass", (torch.Tensor,), {{}})),
        ]
        for make in makers:
            x = make()
            array = db.convert(x, "numpy")
            x.share_memory_().zero_()
            print(x.is_shared() and array.min() == array.max() == 1)
    """
    assert run_child(code).split() == ["True"] * 6


@on_linux
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loader_does_not_free_what_its_dataset_shares(method, tmp_path):
    need("torch")
    (tmp_path / "samples.py").write_text(
        """
import torch, dlpack_bridge as db

class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.table, self.earlier = torch.full((10_000_000,), 7.0), []

    def __len__(self):
        return 4

    def __getitem__(self, at):
        x = torch.full((10_000_000,), float(at))
        self.earlier.append(db.convert(x, "numpy"))
        return x, self.table, [float(array.max()) for array in self.earlier]
"""
    )
    code = f"""
        import sys, torch
        sys.path.insert(0, {str(tmp_path)!r})
        from samples import Samples
        samples = Samples()
        table = db.convert(samples.table, "numpy")
        loader = torch.utils.data.DataLoader(
            samples, None, num_workers=1, prefetch_factor=1, multiprocessing_context={method!r}
        )
        batches = [(db.convert(x, "numpy"), seen) for x, _, seen in loader]
        print([float(x.max()) for x, _ in batches], batches[-1][1], table.min(), table.max())
    """
    assert run_child(code) == "[0.0, 1.0, 2.0, 3.0] [0.0, 1.0, 2.0, 3.0] 7.0 7.0"


@on_linux
def test_a_shared_storage_still_works_in_pytorch(tmp_path):
    torch = need("torch")
    x = torch.arange(4.0)
    array = db.convert(x, "numpy")
    x += 1
    torch.save(x, tmp_path / "x")
    assert torch.load(tmp_path / "x", weights_only=True).tolist() == array.tolist() == [1, 2, 3, 4]
    assert x.resize_(8)[:4].tolist() == [1, 2, 3, 4]

    shared = torch.zeros(2).share_memory_()
    db.convert(shared, "numpy")[:] = 5
    assert shared.is_shared()
    assert shared.tolist() == [5, 5]


def test_a_tensor_notices_a_move_by_itself():
    x = need("torch").ones(1000)
    tensor = db.from_dlpack(x)
    x.share_memory_()
    for use in np.asarray, db.to_dlpack, lambda x: db.require(x, copy=True):
        with pytest.raises(db.InvalidTensorError, match="resized or moved"):
            use(tensor)


def test_an_unknown_layout_freezes_the_storage_as_numpy_does():
    need("torch")
    code = """
        import torch
        torch.frombuffer = None  # which the probe needs
        for traced in False, True:
            x = torch.ones(10_000_000)
            if traced:
                kept = []
                torch.jit.trace(lambda y: kept.append(db.convert(x, "numpy")) or y, torch.ones(1))
            array = kept[0] if traced else db.convert(x, "numpy")
            try:
                x.resize_(20_000_000)
            except RuntimeError as error:
                print("not resizable" in str(error), array.max())
    """
    assert run_child(code).split() == ["True", "1.0"] * 2


@on_linux
def test_threads_may_share_and_drop_one_storage_at_once():
    need("torch")
    code = """
        import torch
        from concurrent.futures import ThreadPoolExecutor
        def read(x):
            return all(db.convert(x, "numpy")[-1] == 1 for _ in range(20))
        with ThreadPoolExecutor(4) as pool:
            print(all(all(pool.map(read, [torch.ones(1000)] * 4)) for _ in range(200)))
    """
    assert run_child(code, env=TRASH_FREED_MEMORY) == "True"


def test_a_write_by_mlx_frees_nothing_under_a_sharer():
    need("mlx.core")
    code = """
        import mlx.core as mx
        mx.set_cache_limit(0)
        x = mx.ones(10_000_000)
        array = db.convert(x, "numpy")
        x[0] = 9
        x += 1
        mx.eval(x)
        print(array.min(), array.max())
    """
    assert run_child(code, env=TRASH_FREED_MEMORY) == "1.0 1.0"
