"""The smallest ONNX model, written out here so that the grid does not need the onnx package."""

ONNX_TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16",
    17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz",
    21: "uint4", 22: "int4", 23: "float4_e2m1fn", 24: "float8_e8m0fnu", 25: "uint2", 26: "int2",
}  # fmt: skip

_HAVE_MAX = ("float16", "float32", "float64", "int32", "int64", "uint32", "uint64")


def _message(*fields: tuple[int, int | bytes]) -> bytes:
    """Protocol Buffers, for numbers and lengths under 128."""
    return b"".join(
        bytes([number << 3, value])
        if isinstance(value, int)
        else bytes([number << 3 | 2, len(value)]) + value
        for number, value in fields
    )


def _cast(source: bytes, result: bytes, to: int) -> bytes:
    attribute = _message((1, b"to"), (3, to)) + b"\xa0\x01\x02"  # field 20, its type, is INT
    return _message((1, source), (2, result), (4, b"Cast"), (5, attribute))


def _model(element_type: int, nodes: list[bytes], output: bytes) -> bytes:
    kind = _message((1, _message((1, element_type))))
    x, y = (_message((1, each), (2, kind)) for each in (b"x", output))
    graph = _message(*((1, node) for node in nodes), (2, b"same"), (11, x), (12, y))
    opset = {23: 23, 24: 24, 25: 25, 26: 25}.get(element_type, 21)  # the first that has it
    return _message((1, 10), (7, graph), (8, _message((2, opset))))


def unchanging_model(element_type: int) -> bytes:
    """A model whose output "y" equals its input "x", of any shape."""
    if ONNX_TYPES[element_type] in _HAVE_MAX:
        nodes = [_message((1, b"x"), (1, b"x"), (2, b"y"), (4, b"Max"))]
    elif element_type <= 20:
        nodes = [_message((1, b"x"), (2, b"y"), (4, b"Identity"))]
    else:
        nodes = [_cast(b"x", b"f", 1), _cast(b"f", b"y", element_type)]
    return _model(element_type, nodes, b"y")


def empty_model(element_type: int) -> bytes:
    """A model whose output is its input "x"."""
    return _model(element_type, [], b"x")
