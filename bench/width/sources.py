"""The kinds of source, and how a user would get at the values of each."""

from typing import NamedTuple


class Source(NamedTuple):
    name: str
    make: str  # from `a`
    numpy: str = "np.asarray(x)"  # the user's line for a NumPy array, with no needless copy
    # What else is true of it:
    #   dlpack: the frameworks' own from_dlpack takes it
    #   fixed: `numpy` gives memory that nobody may write to, so a target that could gets a copy
    #   fresh: `numpy` makes new memory
    #   odd: `numpy` gives strides that PyTorch does not take
    #   wide: its dtype has 64 bits
    #   single: it has one value, and so only one size
    #   other: it is not a matrix of float32
    #   typical: it stands for its kind, in rows that would be too many with every source
    traits: str = ""
    framework: str = ""  # its name as a target

    def has(self, trait: str) -> bool:
        return trait in self.traits.split()

    @property
    def setup(self) -> str:
        return f"x = {self.make}"

    @property
    def line(self) -> str:
        """`numpy` as a line by itself, which is a call even for an array."""
        return "np.asarray(x)" if self.numpy == "x" else self.numpy

    @property
    def writable(self) -> str:
        return f"{self.numpy}.copy()" if self.has("fixed") or self.has("odd") else self.numpy

    @property
    def copied(self) -> str:
        return self.numpy if self.has("fresh") else f"{self.numpy}.copy('K')"


_FLAT = "a.ravel()"
_ROWS = "a[:20]"  # Python's own numbers take a hundred times as long as an array's
_COLUMNS = "a.reshape(-1, 4).T.copy()"
_NAMED = f"dict(zip('abcd', {_COLUMNS}))"

SOURCES = [
    Source("NumPy", "a", "x", "dlpack typical", "numpy"),
    Source("NumPy, transposed", "a.T", "x", "dlpack typical"),
    Source("NumPy, gapped", "a[:, ::2]", "x", "dlpack"),
    Source("NumPy, reversed", "a[::-1]", "x", "odd"),
    Source("NumPy, read-only", "a; x.flags.writeable = False", "x", "fixed"),
    Source("NumPy, bool", "a > 64", "x", "dlpack other"),
    Source("NumPy, subclass", "a.view(props.ArraySubclass)", traits="dlpack"),
    Source("NumPy, scalar", "a[0, 0]", traits="fresh other single"),
    Source("NumPy, masked", "np.ma.masked_array(a, a < 0)", "props.unmasked(x)"),
    Source("NumPy, byte-swapped", "a.astype('>f4')", "x.astype('f4')", "fresh"),
    Source(
        "NumPy, field", "np.rec.fromarrays([a, a > 0]).view(np.ndarray)['f0']", "x.copy()", "fresh"
    ),
    Source("PyTorch", "torch.tensor(a)", "x.numpy()", "dlpack typical", "torch"),
    Source("PyTorch, transposed", "torch.tensor(a).T", "x.numpy()", "dlpack"),
    Source(
        "PyTorch, Parameter", "torch.nn.Parameter(torch.tensor(a), False)", "x.numpy()", "dlpack"
    ),
    Source(
        "PyTorch, subclass",
        "torch.tensor(a).as_subclass(props.tensor_subclass())",
        "x.numpy()",
        "dlpack",
    ),
    Source(
        "PyTorch, conjugated",
        "torch.tensor(a * 1j).conj()",
        "x.resolve_conj().numpy()",
        "fresh other",
    ),
    Source(
        "JAX", "jnp.array(a).block_until_ready()", traits="dlpack fixed typical", framework="jax"
    ),
    Source(
        "TensorFlow", "tf.constant(a)", "np.asarray(memoryview(x))", "fixed typical", "tensorflow"
    ),
    Source("TensorFlow, Variable", "tf.Variable(a)", "x.numpy()", "fresh"),
    Source("MLX", "mx.array(a)", traits="fixed typical", framework="mlx"),
    Source("Paddle", "paddle.to_tensor(a)", "np.from_dlpack(x)", "dlpack typical", "paddle"),
    Source("Warp", "wp.array(a, device='cpu')", "x.numpy()", "dlpack", "warp"),
    Source("ONNX Runtime", "ort.OrtValue.ortvalue_from_numpy(a)", "x.numpy()", "", "onnxruntime"),
    Source("tvm-ffi", "tvm_ffi.from_dlpack(a)", "np.from_dlpack(x)", "dlpack", "tvm_ffi"),
    Source("array API", "xp.asarray(a)", "np.from_dlpack(x)", "dlpack"),
    Source("Arrow tensor", "pa.Tensor.from_numpy(a)", "x.to_numpy()", "", "pyarrow"),
    Source("Arrow array", f"pa.array({_FLAT})", "x.to_numpy()", "fixed other"),
    Source(
        "Arrow chunks",
        "pa.chunked_array(np.array_split(a.ravel(), 3))",
        "x.to_numpy()",
        "fresh other",
    ),
    Source(
        "Arrow table",
        f"pa.table({_NAMED})",
        "np.stack([c.to_numpy() for c in x.columns]).T",
        "fresh",
    ),
    Source("pandas series", f"pd.Series({_FLAT})", "x.to_numpy()", "fixed other"),
    Source("pandas frame", "pd.DataFrame(a.reshape(-1, 4))", "x.to_numpy()", "fixed"),
    Source(
        "pandas frame, mixed",
        f"pd.DataFrame({_NAMED}).astype({{'a': 'int8'}})",
        "x.to_numpy()",
        "fresh",
    ),
    Source("Polars series", f"pl.Series({_FLAT})", "x.to_numpy()", "fixed other"),
    Source(
        "Polars frame",
        f"pl.DataFrame({{k: v.copy() for k, v in {_NAMED}.items()}})",
        "x.to_numpy()",
        "fresh",
    ),
    Source("xarray", "xr.DataArray(a)", "x.values"),
    Source("h5py", "h5py.File(path + '.h5', 'w').create_dataset('x', data=a)", "x[...]", "fresh"),
    Source("Pillow", "Image.fromarray(a.astype('uint8')).convert('RGB')", traits="fixed other"),
    Source("bytes", "a.tobytes()", "np.frombuffer(x, 'uint8')", "fixed other"),
    Source("bytearray", "bytearray(a)", "np.frombuffer(x, 'uint8')", "other"),
    Source("memoryview", "memoryview(a)"),
    Source("array.array", "array.array('f', a.tobytes())", traits="other"),
    Source("ctypes", "np.ctypeslib.as_ctypes(a)"),
    Source("__array_interface__", "props.Interface(a)"),
    Source("__array__, lending", "props.Lending(a)"),
    Source("__array__, copying", "props.Copying(a)", traits="fresh"),
    Source("__dlpack__", "props.Producer(a)", "np.from_dlpack(x)", "dlpack"),
    Source("__dlpack__, legacy", "props.OldProducer(a)", "np.from_dlpack(x)", "fixed"),
    Source("Tensor", "db.from_dlpack(a)", "np.from_dlpack(x)", "dlpack typical"),
    Source("float", "1.5", traits="fresh wide other single"),
    Source("list of floats", f"{_ROWS}.ravel().tolist()", traits="fresh wide other typical"),
    Source("list of ints", f"{_ROWS}.astype(int).ravel().tolist()", traits="fresh wide other"),
    Source("list of both", f"[1, *{_ROWS}.ravel().tolist()]", traits="fresh wide other"),
    Source("nested lists", f"{_ROWS}.reshape(-1, 4).tolist()", traits="fresh wide other"),
    Source(
        "range", f"range({_ROWS}.size)", "np.arange(x.start, x.stop, x.step)", "fresh wide other"
    ),
    Source("list of arrays", "list(a)", traits="fresh typical"),
    Source("list of tensors", "list(torch.tensor(a))", "torch.stack(x).numpy()", "fresh"),
]
BY_NAME = {source.name: source for source in SOURCES}
TYPICAL = [source for source in SOURCES if source.has("typical")]
