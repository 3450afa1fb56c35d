"""A damaged file is refused with its name, the tensor's and the fault."""

import json
import mmap
import os

import numpy as np
import pytest

import dlpack_bridge as db
from tests.storage.samples import join


@pytest.fixture
def refusal(path, monkeypatch):
    """The message for a file of this content, which must come before anything is mapped."""

    def refuse(content):
        path.write_bytes(content)
        messages = set()
        for read in (db.load, db.load_metadata, lambda path: db.load(path, mmap=True)):
            with pytest.raises(db.InvalidTensorError) as caught:
                read(path)
            messages.add(str(caught.value))
        (message,) = messages
        assert message.startswith(f"{path}: ")
        assert len(message) < len(str(path)) + 500
        return message

    monkeypatch.delattr(mmap, "mmap")
    return refuse


@pytest.fixture
def parts(path):
    """Of a good file: "a" at bytes 0 to 64, and "b" in memory order at 64 to 88."""
    header = {
        "a": {"dtype": "F64", "shape": [8], "data_offsets": [0, 64]},
        "b::stored": {"dtype": "F32", "shape": [3, 2], "data_offsets": [64, 88]},
    }
    record = {"name": "b", "dtype": "float32", "padded": False, "shape": [2, 3], "strides": [1, 2]}
    parts = header, {"version": 1, "tensors": {"b::stored": record}, "fillers": []}, bytes(88)
    path.write_bytes(rejoin(*parts))
    assert list(db.load(path)) == ["a", "b"]
    return parts


def rejoin(header, manifest, data):
    return join({**header, "__metadata__": {"dlpack_bridge": json.dumps(manifest)}}, data)


def test_a_file_cut_anywhere_is_refused(parts, path, refusal):
    content = path.read_bytes()
    for length in range(len(content)):
        assert "truncated" in refusal(content[:length])
    assert "tensor 'b::stored': it ends at byte 88, but the data has 87" in refusal(content[:-1])
    assert "1 stray bytes follow the last tensor, 'b::stored'" in refusal(content + b"\0")


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ((100_000_001).to_bytes(8, "little"), "claims 100000001 bytes, and the limit is 100000000"),
        ((100_000_000).to_bytes(8, "little"), "truncated"),
        (b"\xff" * 9, "the limit is"),
        (b"version 1\noid sha256:0\n", "Git LFS pointer"),
        (b"PK\x03\x04\0\0\x08\x08", "zip archive"),
        (b'{"weight_map": {}}', "the name of an index must end in .json"),
        (join(b""), "not valid JSON"),
        (join(b'{"\xff":1}'), "not valid JSON"),
        (join("{}".encode("utf-16")), "not valid JSON"),
        (join(b"[" * 100_000), "not valid JSON"),
        (join(b'{"a":' + b"9" * 5000 + b"}"), "not valid JSON"),
        (join(b'{"b":1,"a":1,"a":1}'), "the key 'a' appears twice"),
        (join(b'{"a":NaN}'), "tensor 'a': its entry is nan"),
        (join({"\ud800": 1}), r"tensor '\ud800': its entry is 1"),
        (join([]), "the header is []; it must be a JSON object"),
        (join({"a": 1}), "tensor 'a': its entry is 1"),
        (join({"a" * 9999: "b" * 9999}), "its entry is 'bbb"),
        (join({"__metadata__": []}), "__metadata__ is []"),
        (join({"__metadata__": {"epoch": 3}}), "the metadata 'epoch' is 3; it must be a string"),
        (join({"__metadata__": {"dlpack_bridge": "{"}}), "'dlpack_bridge' metadata is not valid"),
        (join({}, b"xy"), "2 stray bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused(content, fault, refusal):
    assert fault in refusal(content)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"dtype": "F128"}, "dtype is 'F128'; it must be one of BOOL"),
        ({"dtype": ["F32"]}, "dtype is ['F32']"),
        ({"shape": None}, "shape is missing"),
        ({"shape": [3.0, 2]}, "shape is [3.0, 2]"),
        ({"shape": [[3], 2]}, "shape is [[3], 2]"),
        ({"shape": ""}, "shape is ''"),
        ({"shape": [6, True]}, "shape is [6, True]"),
        ({"shape": [2**64]}, "a list of 64-bit integers"),
        ({"shape": [-3, -2]}, "cannot be negative"),
        ({"shape": [2**62, 4]}, "overflows"),
        ({"shape": [1] * 64 + [6]}, "64"),
        ({"shape": [3, 3]}, "needs 36 bytes, but data_offsets [64, 88] hold 24"),
        ({"dtype": "F4", "shape": [47]}, "whole number of bytes"),
        ({"data_offsets": [64]}, "data_offsets is [64]"),
        ({"data_offsets": [88, 64]}, "0 <= begin <= end"),
        ({"data_offsets": [-24, 0]}, "0 <= begin <= end"),
        ({"data_offsets": [60, 84]}, "overlap 'a'"),
        ({"data_offsets": [68, 92]}, "gap from byte 64"),
    ],
    ids=str,
)
def test_a_bad_entry_is_refused(change, fault, parts, refusal):
    parts[0]["b::stored"].update(change)
    message = refusal(rejoin(*parts))
    assert "tensor 'b::stored': " in message
    assert fault in message


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"strides": [1, 3]}, "reach bytes 0 to 32, but 24 are stored"),
        ({"strides": [-1, 2]}, "reach bytes -4 to 20"),
        ({"strides": [0, 0]}, "reach bytes 0 to 4"),
        ({"strides": [5, 0]}, "is broadcast; it must be dense"),
        ({"strides": [1, 2**62]}, "overflows"),
        ({"strides": [1]}, "needs 2 entries"),
        ({"strides": "F"}, "strides is 'F'"),
        ({"dtype": "float33"}, "unknown dtype 'float33'"),
        ({"dtype": "float32x0"}, "lanes 0"),
        ({"dtype": "float32x99999"}, "lanes 99999"),
        ({"dtype": 32}, "dtype is 32"),
        ({"padded": True}, "only sub-byte types"),
        ({"padded": None}, "padded is missing"),
        ({"name": 1}, "name is 1"),
    ],
    ids=str,
)
def test_a_bad_layout_record_is_refused(change, fault, parts, refusal):
    parts[1]["tensors"]["b::stored"].update(change)
    message = refusal(rejoin(*parts))
    assert "tensor 'b::stored': " in message
    assert fault in message


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"version": 2}, "version is 2, and this release reads up to 1; upgrade"),
        ({"version": "1"}, "the format version is '1'"),
        ({"tensors": []}, "'tensors' is []"),
        ({"tensors": {"c": {}}}, "tensor 'c': name is missing"),
        ({"tensors": {"a": 1}}, "tensor 'a': its layout record is 1"),
        ({"added": []}, "'added' is []"),
        ({"layouts": []}, "'layouts' is []"),
        ({"layouts": {"a": 1}}, "tensor 'a': its layout is 1"),
        ({"layouts": {"a": {"shape": [8]}}}, "tensor 'a': strides is missing"),
        ({"layouts": {"a": {"shape": [8], "strides": [2]}}}, "reach bytes 0 to 120"),
        ({"layouts": {"a": {"shape": [8], "strides": [-1]}}}, "reach bytes -56 to 8"),
        ({"layouts": {"a": {"shape": [8], "strides": [1, 1]}}}, "tensor 'a': "),
        ({"fillers": [[]]}, "'fillers' is [[]]"),
        ({"fillers": ["a"]}, "tensor 'a': it is listed as filler"),
    ],
    ids=str,
)
def test_a_bad_manifest_is_refused(change, fault, parts, refusal):
    parts[1].update(change)
    assert fault in refusal(rejoin(*parts))


def empty_entry(shape="[0]", offsets="[0,0]", remark="0"):
    fields = f'"dtype":"U8","shape":{shape},"data_offsets":{offsets},"remark":{remark}'
    return join(f'{{"a-0":{{{fields}}}}}'.encode())


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999", "0.0", "9" * 400], ids=len)
def test_an_extent_or_offset_is_a_64_bit_integer(number, refusal):
    assert "shape is [" in refusal(empty_entry(shape=f"[{number}]"))
    assert "data_offsets is [" in refusal(empty_entry(offsets=f"[0,{number}]"))


@pytest.mark.parametrize(
    "remark",
    ["-0", "NaN", "-1e999", "9" * 400, r'"\ud800"', "[" * 200 + "]" * 200],
    ids=lambda text: text[:6],
)
def test_an_unknown_field_may_hold_whatever_python_parses(remark, path):
    path.write_bytes(empty_entry(remark=remark))
    assert db.load(path)["a-0"].shape == (0,)


def test_an_unknown_field_that_is_too_deep_to_parse_is_refused(refusal):
    assert "not valid JSON" in refusal(empty_entry(remark="[" * 100_000 + "]" * 100_000))


def test_two_tensors_cannot_have_one_name(parts, refusal):
    parts[1]["tensors"]["b::stored"]["name"] = "a"
    assert "tensor 'a': two entries have this name" in refusal(rejoin(*parts))


@pytest.mark.parametrize("mapped", [True, False])
def test_a_file_that_shrinks_while_it_is_opened_is_refused(mapped, path, monkeypatch):
    def parse_then_truncate(*arguments, parse=json.loads, **keywords):
        os.truncate(path, 1000)
        return parse(*arguments, **keywords)

    db.save(path, {"x": np.zeros(100_000)})
    monkeypatch.setattr(json, "loads", parse_then_truncate)
    with pytest.raises(db.InvalidTensorError, match="truncated while it was being read"):
        db.load(path, mmap=mapped)


@pytest.mark.parametrize("mapped", [True, False])
def test_what_other_writers_may_do_is_accepted(mapped, path):
    entry = {"dtype": "I16", "shape": [2], "data_offsets": [1, 5], "remark": "🙂"}
    header = {"x": entry, "__metadata__": None}
    header["first"] = {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}
    header["none"] = {"dtype": "F6_E2M3", "shape": [0], "data_offsets": [5, 5]}
    path.write_bytes(join(header, b"\7\1\0\2\0"))
    loaded = db.load(path, mmap=mapped)
    assert [np.asarray(loaded[name]).tolist() for name in ("first", "x")] == [7, [1, 2]]
    assert str(loaded["none"].dtype) == "float6_e2m3fn"


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_what_is_no_file_is_an_os_error(path):
    with pytest.raises(FileNotFoundError):
        db.load(path)
    with pytest.raises(IsADirectoryError):
        db.load(path.parent)
    os.mkfifo(path)
    with pytest.raises(OSError, match="regular file"):
        db.load(path)
