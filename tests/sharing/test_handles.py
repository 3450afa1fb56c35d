"""Messages that are read twice, damaged, forged or from elsewhere."""

import io
import os
import pickle
import pickletools
import struct
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import dlpack_bridge as db
from tests.sharing.programs import KIB, batch, churn, is_intact, linux_only, message_for
from tests.support import run_child

pytestmark = linux_only

PID, FD, DEVICE, INODE, TOKEN, BLOCK, GENERATION, CLAIM, SERIAL = range(9)  # a handle's words
OFFSET, FLAGS, DTYPE_AND_RANK, EXTENT, STRIDE = range(1, 6)  # and those of a vector's geometry


def parts_of(message):
    """The handle, and each tensor's geometry."""
    return [data for _, data, _ in pickletools.genops(message) if isinstance(data, bytes)]


def forged(part, changes):
    """With other words, and the checksum that goes with them."""
    *words, _ = struct.unpack(f"{len(part) // 8}Q", part)
    words = [changes.get(at, word) % 2**64 for at, word in enumerate(words)]
    total = len(words)
    for word in words:
        total = (total ^ word) * 0x9E3779B97F4A7C15 % 2**64
        total ^= total >> 32
    return struct.pack(f"{len(words) + 1}Q", *words, total)


def load_forged(message, index, changes):
    part = parts_of(message)[index]
    return pickle.loads(message.replace(part, forged(part, changes)))


@pytest.fixture
def message():
    message = message_for(db.share(np.arange(10)))
    held = pickle.loads(message)
    yield message
    assert held.tolist() == [*range(10)]


def test_a_second_read_works_while_anyone_holds_the_block():
    message = message_for(db.share(batch(1, KIB)))
    first, second = pickle.loads(message), pickle.loads(message)
    del first
    churn(KIB)
    assert is_intact(second)


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_second_read_is_otherwise_an_error(is_reused):
    message = message_for(db.share(batch(1, KIB)))
    address = pickle.loads(message)["x"].data_ptr
    if is_reused:
        other = db.share(batch(2, KIB))
        assert other["x"].data_ptr == address
    with pytest.raises(db.BridgeError, match="read before"):
        pickle.loads(message)


def test_a_second_read_does_not_spend_another_messages_claim():
    shared = db.share(batch(1, KIB))
    first, second = message_for(shared), message_for(shared)
    del shared
    for _ in range(3):
        assert is_intact(pickle.loads(first))
    churn(KIB)
    assert is_intact(pickle.loads(second))


def test_any_changed_bit_is_an_error(message):
    for part in parts_of(message):
        for bit in range(8 * len(part)):
            damaged = bytearray(part)
            damaged[bit // 8] ^= 1 << bit % 8
            with pytest.raises(db.InvalidTensorError, match="checksum is wrong"):
                pickle.loads(message.replace(part, damaged))


@pytest.mark.parametrize("wrong", [b"", bytes(7), bytes(8), bytes(10_000), "text", None], ids=type)
def test_a_part_of_another_length_is_an_error(wrong):
    shared, reducers = db.share(np.ones(1)), ForkingPickler(io.BytesIO()).dispatch_table
    block, _ = reducers[db.Tensor](shared)
    receive, (handle,) = reducers[type(block)](block)
    for call in receive, receive(handle):
        with pytest.raises(db.InvalidTensorError, match="length is wrong"):
            call(wrong)


def test_the_forgeries_below_pass_the_checksum(message):
    assert load_forged(message, 0, {PID: 1}).tolist() == [*range(10)]
    assert load_forged(message, 1, {OFFSET: 72, EXTENT: 4, STRIDE: -3}).tolist() == [9, 6, 3, 0]


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        *(({OFFSET: n}, "outside its block") for n in (1, -1, 4096, 2**40)),
        *(({EXTENT: 11}, "outside its block"), ({STRIDE: 2}, "outside its block")),
        ({STRIDE: -1}, "outside its block"),
        ({EXTENT: -1}, "shape"),
        ({STRIDE: 2**62}, "strides"),
        ({DTYPE_AND_RANK: 2**32 | 0x1_40_FF}, "dtype"),
        *(({DTYPE_AND_RANK: rank << 32 | 0x1_40_00}, "length is wrong") for rank in (0, 2, -1, 99)),
        ({0: 0}, "another message"),
    ],
    ids=str,
)
def test_a_geometry_is_validated_against_its_block(message, changes, fault):
    with pytest.raises(db.InvalidTensorError, match=fault):
        load_forged(message, 1, changes)


def test_forged_flags_do_not_make_it_immutable(message):
    assert load_forged(message, 1, {FLAGS: -1})._flags == 1  # only read-only


@pytest.mark.parametrize("word", [BLOCK, GENERATION])
@pytest.mark.parametrize("value", [0, 5, 2**22 - 1, 2**40, -1])
def test_a_block_that_does_not_exist_is_an_error(message, word, value):
    with pytest.raises(db.BridgeError, match="has been released"):
        load_forged(message, 0, {word: value if word == BLOCK else ~value})


def test_a_handle_of_another_file_with_the_same_inode_is_an_error(message):
    with pytest.raises(db.InvalidTensorError, match="of another program"):
        load_forged(message, 0, {TOKEN: 1})


@pytest.mark.parametrize(
    ("content", "has_name"), [(b"", True), (b"some text", True), (b"some text", False)]
)
def test_a_handle_that_leads_to_any_other_file_leaves_it_alone(
    message, tmp_path, content, has_name
):
    with open(tmp_path / "file", "w+b", buffering=0) as file:
        file.write(content)
        if not has_name:
            os.unlink(file.name)
        status = os.stat(file.fileno())
        with pytest.raises(db.InvalidTensorError, match="of another program"):
            load_forged(
                message, 0, {FD: file.fileno(), DEVICE: status.st_dev, INODE: status.st_ino}
            )
        assert os.pread(file.fileno(), 100, 0) == content


def test_a_message_of_a_program_that_has_ended_names_the_cure():
    stored = run_child("""
        from multiprocessing.reduction import ForkingPickler
        print(ForkingPickler.dumps(db.share(np.ones(3))).hex())
    """)
    with pytest.raises(db.BridgeError, match="import dlpack_bridge in the main process"):
        pickle.loads(bytes.fromhex(stored))
