"""The rows: each call crossed with the sources that it takes."""

from collections.abc import Iterator
from typing import Any

from bench.width.row import SMALL, Row
from bench.width.sources import BY_NAME, SOURCES, TYPICAL, Source

# The user's line from a NumPy array to each target. JAX and TensorFlow get a copy, as from us.
TARGETS = {
    "numpy": "{}",
    "torch": "torch.from_numpy({})",
    "jax": "jnp.array({}).block_until_ready()",
    "tensorflow": "tf.constant({})",
    "mlx": "mx.array({})",
    "paddle": "paddle.from_dlpack({})",
    "warp": "wp.from_dlpack({})",
    "pyarrow": "pa.Tensor.from_numpy({})",
    "onnxruntime": "ort.OrtValue.ortvalue_from_numpy({})",
    "tvm_ffi": "tvm_ffi.from_dlpack({})",
}
# Each framework's own way to do nothing, to copy, to cast to float16 and to make a new tensor.
OWN = {
    "numpy": ("np.asarray(x)", "x.copy()", "x.astype('float16')", "np.empty(x.shape, x.dtype)"),
    "torch": ("torch.as_tensor(x)", "x.clone()", "x.half()", "x.new_empty(x.shape)"),
    "jax": ("jnp.asarray(x)", "x.copy()", "x.astype('float16')", "jnp.empty(x.shape, x.dtype)"),
    "tensorflow": (
        "tf.convert_to_tensor(x)",
        "tf.raw_ops.DeepCopy(x=x)",
        "tf.cast(x, 'float16')",
        "tf.zeros(x.shape, x.dtype)",
    ),
    "mlx": ("mx.asarray(x)", "mx.array(x)", "x.astype(mx.float16)", "mx.zeros(x.shape, x.dtype)"),
    "paddle": (
        "paddle.as_tensor(x)",
        "x.clone()",
        "x.astype('float16')",
        "paddle.empty(x.shape, x.dtype)",
    ),
}
_AWAITED = {"jax": "{}.block_until_ready()", "mlx": "props.evaluated(mx.eval, {})"}


_LEARNING = Source("PyTorch, requires_grad", "torch.tensor(a, requires_grad=True)")


def _on(source: Source, call: str, ours: str, *peers: str, also: str = "", **rest: Any) -> Row:
    if source.has("single"):
        rest["sizes"] = SMALL
    return Row(call, source.name, f"{source.setup}\n{also}", ours, peers, **rest)


def _named(*names: str) -> list[Source]:
    return [BY_NAME[name] for name in names]


def _to(target: str, source: Source) -> list[str]:
    array = source.writable if target == "torch" else source.numpy
    lines = [TARGETS[target].format(array)]
    if target == "torch" and source.has("dlpack") and not source.has("fixed"):
        lines.append("torch.from_dlpack(x)")
    return lines


def _hand_offs() -> Iterator[Row]:
    for source in SOURCES:
        shared = ["np.from_dlpack(x)"] if source.has("dlpack") else []
        as_array = dict.fromkeys([source.line, *shared])
        yield _on(source, "from_dlpack", "db.from_dlpack(x)", *as_array)
        yield _on(source, "convert", "db.convert(x, 'numpy')", *as_array)
        if not source.name.startswith("PyTorch"):
            yield _on(source, "convert", "db.convert(x, 'torch')", *_to("torch", source))
        export = "{}.__dlpack__(max_version=(1, 0))"
        own = "x.__dlpack__()" if source.name == "Warp" else export.format("x")
        exports = [export.format(source.numpy), *([own] if shared else [])]
        yield _on(source, "to_dlpack", "db.to_dlpack(x)", *dict.fromkeys(exports), sizes=SMALL)
        yield _on(source, "require", "db.require(x, 'C')", f"np.asarray({source.numpy}, order='C')")
        out = f"out = np.zeros_like({source.numpy}, order='C', subok=False)"
        yield _on(
            source,
            "copyto",
            "db.copyto(out, x)",
            f"np.copyto(out, {source.numpy})",
            also=out,
            outcome="out",
        )
        yield _on(source, "explain", "db.explain(x, 'numpy')", sizes=SMALL)
    for source in TYPICAL:
        for target in TARGETS:
            if target in ("numpy", "torch", source.framework) or (
                source.has("wide") and target != "jax"
            ):
                continue
            if target in ("jax", "tensorflow") or source.name in ("NumPy", "PyTorch"):
                yield _on(source, "convert", f"db.convert(x, {target!r})", *_to(target, source))
    capsule = "a.__dlpack__(max_version=(1, 0))"
    for call, ours in [
        ("from_dlpack", "db.from_dlpack({})"),
        ("convert", "db.convert({}, 'torch')"),
    ]:
        yield Row(call, "capsule", "", ours.format(capsule), (f"torch.from_dlpack({capsule})",))
    yield _on(BY_NAME["NumPy"], "convert", "db.convert(x, xp)", "xp.from_dlpack(x)")
    bfloat16 = "x = torch.tensor(a).bfloat16()"
    view = "x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)"
    yield Row("convert", "PyTorch, bfloat16", bfloat16, "db.convert(x, 'numpy')", (view,))
    view = "torch.from_numpy(x.view('int16')).view(torch.bfloat16)"
    bfloat16 = "x = a.astype(ml_dtypes.bfloat16)"
    yield Row(
        "convert", "NumPy, bfloat16", bfloat16, "db.convert(x, 'torch')", (view,), "result.float()"
    )


def _keywords() -> Iterator[Row]:
    for source in TYPICAL:
        array = source.line
        lines = {
            "copy=True": source.copied,
            "dtype='float64'": f"np.asarray({source.numpy}, 'float64')",
            "order='F'": f"np.asfortranarray({source.numpy})",
            "device='cpu', detach=True, narrow=True, stream=None": array,
        }
        if not source.has("fresh"):
            lines["copy=False"] = array
        for keywords, peer in lines.items():
            yield _on(source, "convert", f"db.convert(x, 'numpy', {keywords})", peer)
    for source in _named("JAX", "TensorFlow", "MLX"):
        ours = "db.convert(x, 'torch', assume_no_writes=True)"
        yield _on(source, "convert", ours, "torch.from_dlpack(x)")
    tensor, sharing = BY_NAME["PyTorch"], "tf.experimental.dlpack.from_dlpack(x.__dlpack__())"
    yield _on(tensor, "convert", "db.convert(x, 'jax', copy=False)", "jnp.from_dlpack(x)")
    yield _on(tensor, "convert", "db.convert(x, 'tensorflow', copy=False)", sharing)
    ours, peer = "db.convert(x, 'jax', narrow=True)", TARGETS["jax"].format("x")
    yield Row("convert", "NumPy, float64", "x = a.astype(float)", ours, (peer,))
    for source in _named("list of floats", "nested lists", "list of ints"):
        ours = "db.convert(x, 'torch', dtype='float32')"
        yield _on(source, "convert", ours, "torch.tensor(x, dtype=torch.float32)")

    yield _on(_LEARNING, "convert", "db.convert(x, 'numpy', detach=True)", "x.detach().numpy()")
    yield _on(_LEARNING, "convert", "db.convert(x, 'torch', detach=True)", "x.detach()")
    yield _on(_LEARNING, "convert", "db.convert(x, 'torch', dtype='float16')", "x.half()")
    yield _on(_LEARNING, "convert", "db.convert(x.T, 'torch', order='C')", "x.T.contiguous()")
    quiet = "ours = torch.no_grad()(db.convert); theirs = torch.no_grad()(torch.Tensor.numpy)"
    yield _on(
        _LEARNING._replace(name="PyTorch, under no_grad"),
        "convert",
        "ours(x, 'numpy')",
        "theirs(x)",
        also=quiet,
    )


def _in_own_framework() -> Iterator[Row]:
    for source in SOURCES:
        if (name := source.framework) not in OWN:
            continue
        done = _AWAITED.get(name, "{}").format
        same, copied, cast, empty = OWN[name]
        yield _on(source, "convert", f"db.convert(x, {name!r})", same, sizes=SMALL)
        yield _on(source, "convert", "db.convert(a, x)", TARGETS[name].format("a"), sizes=SMALL)
        for keywords, peer in ("copy=True", copied), ("dtype='float16'", cast):
            yield _on(source, "convert", done(f"db.convert(x, {name!r}, {keywords})"), done(peer))
        ours = done("db.empty(x.shape, like=x)")
        yield _on(source, "empty", ours, done(empty), outcome="list(result.shape)")
        yield _on(
            source,
            "accepts",
            "props.accepting(x)",
            "props.checked(x, dtype)",
            also="dtype = x.dtype",
            sizes=SMALL,
        )
    for source, peer in [
        (BY_NAME["NumPy"], "np.ascontiguousarray(x)"),
        (BY_NAME["PyTorch"], "x.contiguous()"),
        (_LEARNING, "x.contiguous()"),
    ]:
        yield _on(source, "accepts", "props.arranging(x)", peer, also="x = x.T")
    ours, peer = "db.empty(a.shape, order='F')", "np.empty(a.shape, 'float32', 'F')"
    yield Row("empty", "a shape", "", ours, (peer,), "np.asarray(result).strides")


def _contracts_and_memory() -> Iterator[Row]:
    for source in TYPICAL:
        array = source.numpy
        if not source.has("other"):
            terms = "'C', dtype='float32', shape=(None, None)"
            peer = f"props.checked(np.ascontiguousarray({array}), np.float32)"
            yield _on(source, "require", f"db.require(x, {terms})", peer, sizes=SMALL)
            spec = f"spec = db.Spec({terms})"
            yield _on(source, "Spec.require", "spec.require(x)", peer, also=spec, sizes=SMALL)
        if not source.has("fresh"):
            other, peer = f"y = {array}[1:]", f"np.shares_memory({array}, y)"
            yield _on(source, "overlaps", "db.overlaps(x, y)", peer, also=other)
    for source in _named("PyTorch", "Paddle", "Warp", "memoryview"):
        peer, zeros = f"np.copyto({source.numpy}, b)", "b = a + 1"
        yield _on(source, "copyto", "db.copyto(x, b)", peer, also=zeros, outcome="x")
    for owner, setup in {
        "NumPy": "x = a; address = a.ctypes.data",
        "bytearray": "x = bytearray(a); address = np.frombuffer(x).ctypes.data",
    }.items():
        ours = "db.from_pointer(address, a.shape, 'float32', owner=x)"
        yield Row("from_pointer", owner, setup, ours, ("np.ndarray(a.shape, 'float32', x)",))
    yield Row(
        "Spec", "keywords", "", "db.Spec('C', dtype='float32', shape=('n', 3))", (), sizes=SMALL
    )
    yield Row("track_copies", "NumPy", "", "props.with_copies(a)", (), sizes=SMALL)
    yield Row("get_num_threads", "nothing", "", "db.get_num_threads()", (), sizes=SMALL)
    yield Row("inspect", "NumPy", "", "db.inspect(a)", (), sizes=SMALL)
    pointer = "pointer, kept = props.managed(a)"
    yield Row(
        "abi.adopt",
        "a pointer",
        pointer,
        "abi.adopt(pointer)",
        ("props.array_at(pointer.dl_tensor)",),
    )
    for source in _named("NumPy", "PyTorch"):
        peer = f"props.dltensor_by_hand({source.numpy})"
        yield _on(
            source,
            "abi.dltensor",
            "(abi.dltensor(x),)",
            peer,
            outcome="props.array_at(result[0]).copy()",
        )


def _trees_and_functions() -> Iterator[Row]:
    for source, target in zip(
        _named("NumPy", "PyTorch", "JAX"), ("torch", "numpy", "numpy"), strict=True
    ):
        line, ours = _to(target, source)[0], f"db.convert_tree(tree, {target!r})"
        for name, count in ("dict of 2", 2), ("dict of 100", 100):
            tree = f"tree = {{str(n): (lambda a: {source.make})(a + n) for n in range({count})}}"
            peer = f"{{key: {line} for key, x in tree.items()}}"
            yield Row("convert_tree", f"{source.name}, {name}", tree, ours, (peer,), sizes=SMALL)
    pair = "tree = props.Pair(a, a + 1)"
    peer = "props.Pair(torch.from_numpy(tree.first), torch.from_numpy(tree.second))"
    yield Row(
        "convert_tree", "dataclass", pair, "db.convert_tree(tree, 'torch')", (peer,), "vars(result)"
    )

    for source, framework, function, peer in [
        ("NumPy", "numpy", "np.negative", "np.negative(x)"),
        ("NumPy", "torch", "torch.neg", "torch.neg(torch.from_numpy(x)).numpy()"),
        ("PyTorch", "numpy", "np.negative", "torch.from_numpy(np.negative(x.numpy()))"),
        ("PyTorch", "jax", "jnp.negative", "torch.from_dlpack(jnp.negative(jnp.from_dlpack(x)))"),
        ("JAX", "numpy", "np.negative", "jnp.asarray(np.negative(np.asarray(x)))"),
    ]:
        name = f"in_{framework}"
        wrapped = f"{name} = db.wrap({function}, {framework!r})"
        yield _on(BY_NAME[source], "wrap", f"{name}(x)", peer, also=wrapped)
    setup = "x = torch.tensor(a, requires_grad=True); ones = torch.ones(a.shape)\n"
    setup += "in_jax, by_hand = props.jax_from_torch()"
    passes = "torch.autograd.grad({}(x), x, ones)".format
    yield Row(
        "wrap",
        "PyTorch, requires_grad",
        setup,
        passes("in_jax"),
        (passes("by_hand"),),
        needs=("jax",),
    )


def _members() -> Iterator[Row]:
    """Of Tensor and the classes that describe one, beside NumPy's and PyTorch's."""
    matrix, one = "x = db.from_dlpack(a)", "a = a[0, :1].reshape(()); x = db.from_dlpack(a)"
    tensor = f"{matrix}; t = torch.tensor(a)"
    alike = {
        **{name: f"{{}}.{name}" for name in ("shape", "ndim", "size", "nbytes")},
        "__len__": "len({})",
        "__dlpack__": "{}.__dlpack__(max_version=(1, 0))",
        "__dlpack_device__": "{}.__dlpack_device__()",
        "__array__": "{}.__array__()",
        "__buffer__": "memoryview({})",
        "tolist": "{}.tolist()",
    }
    for name, line in alike.items():
        sizes = {} if name == "tolist" else {"sizes": SMALL}
        yield Row(
            f"Tensor.{name}", "Tensor", matrix, line.format("x"), (line.format("a"),), **sizes
        )
    of_one_value = {
        "item": "{}.item()",
        **{f"__{kind}__": f"{kind}({{}})" for kind in ("bool", "int", "float", "complex")},
        **{"__lt__": "{} < 2", "__le__": "{} <= 2", "__eq__": "{} == 2"},
        **{"__gt__": "{} > 2", "__ge__": "{} >= 2", "__ne__": "{} != 2"},
    }
    for name, line in of_one_value.items():
        yield Row(
            f"Tensor.{name}",
            "Tensor, one value",
            one,
            line.format("x"),
            (line.format("a"),),
            sizes=SMALL,
        )
    for name, ours, peer, outcome in [
        ("numpy", "x.numpy()", "t.numpy()", "result"),
        ("__array__", "np.asarray(x)", "np.asarray(t)", "result"),
        ("strides", "x.strides", "t.stride()", "result"),
        ("dtype", "x.dtype", "a.dtype", "str(result)"),
        ("device", "x.device", "t.device", "str(result)"),
        ("data_ptr", "x.data_ptr", "a.ctypes.data", "result"),
        ("byte_offset", "x.byte_offset", "t.storage_offset()", "result"),
        ("readonly", "x.readonly", "not a.flags.writeable", "result"),
        ("is_copy", "x.is_copy", "a.base is not None", "result"),
        ("is_dense", "x.is_dense", "a.flags.forc", "result"),
        ("layout", "x.layout.strides", "t.stride()", "result"),
    ]:
        yield Row(f"Tensor.{name}", "Tensor", tensor, ours, (peer,), outcome, SMALL)
    for name in "is_opaque", "is_non_overlapping", "is_non_overlapping_and_dense":
        yield Row(f"Tensor.{name}", "Tensor", matrix, f"x.{name}", (), sizes=SMALL)

    layout = "t = torch.zeros(2, 3, 4, 5); x = db.Layout(t.shape, t.stride()); a = t.numpy()"
    for name, ours, peer in [
        ("shape", "x.shape", "a.shape"),
        ("strides", "x.strides", "t.stride()"),
        ("dim_order", "x.dim_order", "t.dim_order()"),
        ("is_contiguous", "x.is_contiguous", "t.is_contiguous()"),
        ("is_f_contiguous", "x.is_f_contiguous", "a.flags.f_contiguous"),
        (
            "is_channels_last",
            "x.is_channels_last",
            "t.is_contiguous(memory_format=torch.channels_last)",
        ),
        ("is_dense", "x.is_dense", "a.flags.forc"),
        ("is_non_overlapping_and_dense", "x.is_non_overlapping_and_dense", "a.flags.forc"),
        ("is_non_overlapping", "x.is_non_overlapping", "not torch._debug_has_internal_overlap(t)"),
        ("matches", "x.matches((0, 2, 3, 1))", "a.transpose(0, 2, 3, 1).flags.c_contiguous"),
        (
            "from_dim_order",
            "db.Layout.from_dim_order(a.shape, 'C').strides",
            "torch.empty(a.shape, device='meta').stride()",
        ),
    ]:
        yield Row(f"Layout.{name}", "Layout", layout, ours, (peer,), sizes=SMALL)
    yield Row("Layout", "tuples", "", "db.Layout((3, 4), (4, 1))", (), sizes=SMALL)
    for given in "'float32'", "np.float32", "a.dtype":
        yield Row(
            "DType",
            "a dtype",
            "",
            f"db.DType({given})",
            (f"np.dtype({given})",),
            "str(result)",
            SMALL,
        )
    by_name = "np.dtype(str(torch.float32).removeprefix('torch.'))"
    yield Row("DType", "a dtype", "", "db.DType(torch.float32)", (by_name,), "str(result)", SMALL)
    dtype = "x = db.DType('float32'); y = a.dtype"
    yield Row("DType.bits", "DType", dtype, "x.bits", ("8 * y.itemsize",), sizes=SMALL)
    yield Row("DType.__eq__", "DType", dtype, "x == 'float32'", ("y == 'float32'",), sizes=SMALL)
    for name in "code", "lanes", "padded":
        yield Row(f"DType.{name}", "DType", dtype, f"x.{name}", (), sizes=SMALL)
    yield Row(
        "Device",
        "numbers",
        "",
        "db.Device(2, 0)",
        ("torch.device('cuda', 0)",),
        "str(result)",
        SMALL,
    )


def _storage() -> Iterator[Row]:
    for source in _named("NumPy", "NumPy, transposed", "NumPy, gapped"):
        tensor = "t = db.from_dlpack(x)"
        for line in [
            "pickle.loads(pickle.dumps({}, 4))",
            "pickle.loads(pickle.dumps({}, 5))",
            "props.out_of_band({})",
            "copy.deepcopy({})",
        ]:
            call = "Tensor.__deepcopy__" if "deepcopy" in line else "Tensor.__reduce_ex__"
            yield _on(source, call, line.format("t"), line.format("x"), also=tensor)
    for source, library, line in [
        ("NumPy", "st_numpy", "tree"),
        ("NumPy, transposed", "st_numpy", "{k: v.copy() for k, v in tree.items()}"),
        ("PyTorch", "st_torch", "tree"),
    ]:
        make = BY_NAME[source].make
        for name, pieces, sizes in (
            ("one", "[a]", {}),
            ("100", "[a + n for n in range(100)]", {"sizes": SMALL}),
        ):
            label = f"{source}, {name} in a file"
            tree = f"tree = {{str(n): {make} for n, a in enumerate({pieces})}}"
            peer = f"{library}.save_file({line}, path)"
            yield Row(
                "save",
                label,
                tree,
                "db.save(path, tree)",
                (peer,),
                "st_numpy.load_file(path)",
                **sizes,
            )
            if line == "tree":
                saved, peer = f"{tree}; {peer}", f"{library}.load_file(path)"
                ours = (
                    "db.load(path, 'numpy')"
                    if source == "NumPy"
                    else "db.load(path, 'torch', mmap=True)"
                )
                yield Row("load", label, saved, ours, (peer,), **sizes)
    saved = "st_numpy.save_file({'a': a}, path, {'epoch': '3'})"
    peer = "safetensors.safe_open(path, 'numpy').metadata()"
    yield Row("load_metadata", "a file", saved, "db.load_metadata(path)", (peer,))


def _comparisons() -> Iterator[Row]:
    ours = "db.testing.assert_close(x, y)"
    for source in TYPICAL:
        peers = [f"np.testing.assert_allclose({source.numpy}, b, 1.3e-6, 1e-5)"]
        if source.framework == "torch":
            peers.append("torch.testing.assert_close(x, y)")
        other = f"b = np.array({source.numpy}); y = {source.make}"
        yield _on(source, "testing.assert_close", ours, *peers, also=other)
    for name, setup in {
        "NumPy, int64": "x = a.astype(int); y = x.copy()",
        "NumPy, nearly equal": "x = a; y = np.nextafter(a, 0)",
        "float": "x = y = 1.5",
    }.items():
        yield Row(
            "testing.assert_close", name, setup, ours, ("np.testing.assert_allclose(x, y, 1.3e-6)",)
        )
    trees = "x, y = ({str(n): torch.tensor(a) + n for n in range(100)} for _ in 'xy')"
    yield Row(
        "testing.assert_close",
        "dict of 100",
        trees,
        ours,
        ("torch.testing.assert_close(x, y)",),
        sizes=SMALL,
    )


def _integrations() -> Iterator[Row]:
    session = "session = props.onnx_session(); out = np.zeros_like(a)\n"
    session += "run = db.integrations.onnxruntime.run"
    call, needs = "integrations.onnxruntime.run", ("onnx", "onnxruntime")
    for source in _named("NumPy", "NumPy, transposed", "PyTorch"):
        peer = f"session.run(None, {{'x': {source.numpy}}})[0]"
        yield _on(source, call, "run(session, {'x': x})['y']", peer, also=session, needs=needs)
    ours, peer = "run(session, {'x': a}, {'y': out})", "props.run_bound(session, a, out)"
    yield Row(call, "NumPy", session, ours, (peer,), "out", needs=needs)
    for source in _named("PyTorch", "PyTorch, transposed"):
        operators = "enforced, by_hand = props.operators()"
        yield _on(source, "integrations.torch.enforce", "enforced(x)", "by_hand(x)", also=operators)

    prefix = "integrations.executorch"
    loaded = f"props.write_program(path, x.shape); program = db.{prefix}.load(path)\n"
    loaded += "runtime = executorch.Runtime.get(); bare = runtime.load_program(path)\n"
    loaded += "method, bare_method = program.method('forward'), bare.load_method('forward')"
    tensor = BY_NAME["PyTorch"]
    for source, given in (tensor, "x"), (BY_NAME["NumPy"], "torch.from_numpy(x)"):
        peer = f"bare_method.execute([{given}])"
        yield _on(source, f"{prefix}.Program.forward", "program.forward(x)", peer, also=loaded)
        yield _on(source, f"{prefix}.Method.__call__", "method(x)", peer, also=loaded, sizes=SMALL)
    ours, peer = (
        f"db.{prefix}.load(path).forward(x)",
        "runtime.load_program(path).load_method('forward').execute([x])",
    )
    yield _on(tensor, f"{prefix}.load", ours, peer, also=loaded, sizes=SMALL)
    saved = f"{loaded}\ncases = path + '.cases'; program.save_cases(cases, [(x, x)])"
    peer = "st_torch.save_file({'x': x, 'y': x.clone()}, cases)"
    yield _on(
        tensor,
        f"{prefix}.Program.save_cases",
        "program.save_cases(cases, [(x, x)])",
        peer,
        also=saved,
    )
    saved += "; st_torch.save_file({'x': x, 'y': x.clone()}, path + '.plain')"
    given = "(case := st_torch.load_file(path + '.plain'))['x']"
    peer = f"torch.testing.assert_close(bare_method.execute([{given}])[0], case['y'])"
    yield _on(tensor, f"{prefix}.Program.verify", "program.verify(cases)", peer, also=saved)


_PARTS = (
    _hand_offs,
    _keywords,
    _in_own_framework,
    _contracts_and_memory,
    _trees_and_functions,
    _members,
    _storage,
    _comparisons,
    _integrations,
)
ROWS = [row for part in _PARTS for row in part()]
