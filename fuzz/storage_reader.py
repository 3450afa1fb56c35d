"""Coverage-guided fuzzing of `load`, with atheris.

    python fuzz/storage_reader.py          a short seeded run, repeatable under PYTHONHASHSEED=0
    python fuzz/storage_reader.py COUNT    COUNT executions, from a random seed
    python fuzz/storage_reader.py FILE     repeat a failure, which was left in build/fuzz/

A file must be refused with an InvalidTensorError that names it, or else open alike mapped and
unmapped, to the very bytes that the safetensors package finds, and survive being saved again.
That package's JSON parser is stricter than Python's, so it gets the header as Python parsed it.
`load` never warns. Saved with order="C", it is refused or has only its own names.
"""

import ctypes
import json
import random
import sys
import warnings
from pathlib import Path
from typing import Any

import atheris  # type: ignore[import-untyped]
import safetensors

with atheris.instrument_imports(include=["dlpack_bridge"]):
    import dlpack_bridge as db
    from dlpack_bridge import load, save

ROOT = Path(__file__).parent.parent
OUT = ROOT / "build" / "fuzz"
PATH = OUT / "storage.safetensors"
SHORT_RUN = 40_000
VALUES: list[Any] = [
    *(float("nan"), float("inf"), "\ud800", 10**400),
    *(None, True, 1.0, "", [], {}, [0], [0, 0], [1] * 65),
    *(-1, 0, 1, 2, 3, 2**31, 2**62, 2**63 - 1, 2**63, -(2**63), 2**64),
    *("U8", "F4", "F6_E2M3", "BF16", "C64", "plain", "square::stored", "x::filler", "__metadata__"),
    *("int1", "int4x3", "float32x4", "float4_e2m1fn", "float4_e2m1fn_x2", "uint8x65535"),
]


def split(content: bytes) -> tuple[Any, bytes]:
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def join(text: bytes, data: bytes) -> bytes:
    return len(text).to_bytes(8, "little") + text + data


def change(node: Any, rng: random.Random) -> Any:
    """Change one place in a JSON value, which may be in a string that holds JSON itself."""
    if isinstance(node, str) and node.startswith('{"'):
        return json.dumps(change(json.loads(node), rng))
    if type(node) is int and rng.random() < 0.5:
        return rng.choice([node + 1, node - 1, node * 2, node // 2, -node])
    if not node or not isinstance(node, dict | list) or rng.random() < 0.05:
        return rng.choice(VALUES)
    node = node.copy()
    places = list(node if isinstance(node, dict) else range(len(node)))
    places += ["__metadata__"] * len(places) if "__metadata__" in places else []
    place, other, action = rng.choice(places), rng.choice(places), rng.random()
    if action < 0.05:
        del node[place]
    elif action < 0.1 and isinstance(node, dict):
        node[rng.choice([f"x.{place}", place.partition("::")[0]])] = node.pop(place)
    elif action < 0.2:
        node[place], node[other] = node[other], node[place]
    else:
        node[place] = change(node[place], rng)
    return node


def mutate(content: bytes, max_size: int, seed: int) -> bytes:
    """Random bytes seldom get past the JSON parser, so most changes keep the structure."""
    rng = random.Random(seed)
    try:
        header, data = split(content)
        if (action := rng.random()) < 0.05:
            resized = (data + bytes(8))[: rng.randrange(len(data) + 8)]
            return join(json.dumps(header).encode(), resized)[:max_size]
        if action < 0.8:
            return join(json.dumps(change(header, rng)).encode(), data)[:max_size]
        if action < 0.9:
            return join(atheris.Mutate(json.dumps(header).encode(), max_size), data)[:max_size]
    except (ValueError, RecursionError):
        pass
    return bytes(atheris.Mutate(content, max_size))


def contents(tensors: dict[str, db.Tensor]) -> dict[str, tuple[db.DType, db.Layout, bytes]]:
    assert all(tensor.is_dense and not tensor.readonly for tensor in tensors.values())
    return {
        name: (tensor.dtype, tensor.layout, ctypes.string_at(tensor.data_ptr, tensor.nbytes))
        for name, tensor in tensors.items()
    }


def plainly(content: bytes) -> bytes:
    """The same entries and data, without the names, the metadata and any unknown fields."""
    header, data = split(content)
    header.pop("__metadata__", None)
    entries = {
        number: {field: entry[field] for field in ("dtype", "shape", "data_offsets")}
        for number, entry in enumerate(header.values())
    }
    return join(json.dumps(entries).encode(), data)


def check(content: bytes) -> None:
    PATH.unlink(missing_ok=True)
    PATH.write_bytes(content)
    try:
        tensors = load(PATH)
    except db.InvalidTensorError as error:
        if not str(error).startswith(f"{PATH}: "):
            raise
        return
    found = contents(tensors)
    assert found == contents(load(PATH, mmap=True))
    entries = safetensors.deserialize(plainly(content))  # type: ignore[no-untyped-call]
    theirs = {bytes(entry["data"]) for _, entry in entries}
    rows = contents({name: db.require(tensor, "C") for name, tensor in tensors.items()})
    for name, (dtype, layout, stored) in contents(load(PATH, order="C")).items():
        whole = len(stored) if dtype.bits >= 8 else -1  # a copy clears the spare bits
        assert layout.is_contiguous
        assert (dtype, stored[:whole]) == (rows[name][0], rows[name][2][:whole])
    # An entry is row-major, unless it holds raw bytes or is from an earlier release.
    assert all(rows[name][2] in theirs or found[name][2] in theirs for name in tensors)
    if any("\ud800" <= char <= "\udfff" for name in tensors for char in name):
        return  # `save` writes UTF-8, which has no lone surrogates
    PATH.unlink()
    save(PATH, tensors)
    for name, (dtype, layout, stored) in contents(load(PATH)).items():
        # Saving clears the spare bits of a packed tensor's last byte.
        whole = len(stored) if dtype.bits >= 8 else -1
        assert (dtype, layout, stored[:whole]) == (*found[name][:2], found[name][2][:whole])
    check_plain(tensors)


def check_plain(tensors: dict[str, db.Tensor]) -> None:
    try:
        save(PATH, tensors, order="C")
    except db.BridgeError:
        return
    except ValueError:
        assert "__metadata__" in tensors
        return
    entries = safetensors.deserialize(PATH.read_bytes())  # type: ignore[no-untyped-call]
    assert {key for key, _ in entries} == set(tensors)
    for tensor in load(PATH).values():
        db.require(tensor, "C", copy=False)


def write_seeds(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.iterdir():
        stale.unlink()
    for kept in sorted((ROOT / "tests" / "storage" / "kept").glob("*.safetensors")):
        (folder / kept.name).write_bytes(kept.read_bytes())
        for number, (name, tensor) in enumerate(load(kept).items()):
            save(folder / f"{kept.stem}-{number}", {name: tensor})
    entries = {
        "a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
        "b": {"dtype": "F4", "shape": [4], "data_offsets": [8, 10]},
    }
    (folder / "ordinary").write_bytes(join(json.dumps(entries).encode(), bytes(range(10))))


def main() -> None:
    warnings.simplefilter("error", db.BridgeWarning)
    argument = sys.argv[1] if len(sys.argv) > 1 else ""
    write_seeds(corpus := OUT / "storage-corpus")
    options = [f"-artifact_prefix={OUT}/storage-", "-max_len=4096", "-len_control=0", "-timeout=60"]
    if argument and not argument.isdigit():
        options.append(argument)
    else:
        options += [f"-runs={argument or SHORT_RUN}", f"-seed={int(not argument)}", str(corpus)]
        options.append("-reload=0")  # rereading the corpus on a timer would undo the seed
    atheris.Setup([sys.argv[0], *options], check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
