"""A save replaces the file whole, or leaves it as it was."""

import os
import signal
import stat
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import run_child

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")
GOOD = np.arange(3)


@pytest.fixture
def old_file(path):
    db.save(path, {"old": GOOD})
    before = path.read_bytes()
    yield path
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        ([GOOD], None, TypeError, "a mapping of names to tensors, found list"),
        ({1: GOOD}, None, TypeError, "name must be a str, found int"),
        ({"\ud800": GOOD}, None, ValueError, "valid Unicode"),
        ({"a": GOOD, "b": {1}}, None, TypeError, "tensor 'b': expected a DLPack producer"),
        ({"a": np.array(["text"])}, None, db.DTypeError, "tensor 'a': "),
        ({"a": db.from_pointer(64, (1,), "int8", device="vulkan")}, None, db.DeviceError, "'a'"),
        ({}, "note", TypeError, "metadata must map str to str"),
        ({}, {"epoch": 3}, TypeError, r"metadata\['epoch'\] must be a str"),
        ({}, {"dlpack_bridge": ""}, ValueError, "reserved"),
    ],
)
def test_bad_arguments(tensors, metadata, error, message, old_file):
    with pytest.raises(error, match=message):
        db.save(old_file, tensors, metadata=metadata)


def test_a_header_that_could_not_be_read_back_is_not_written(old_file):
    with pytest.raises(ValueError, match="the limit is 100000000"):
        db.save(old_file, {}, metadata={"essay": "x" * 100_000_000})


def test_a_refused_save_consumes_no_capsule(old_file):
    capsule = GOOD.__dlpack__()
    with pytest.raises(TypeError):
        db.save(old_file, {"a": capsule, "b": None})
    assert np.array_equal(db.from_dlpack(capsule), GOOD)


@posix
def test_running_out_of_room(old_file):
    code = f"""
        import errno, resource
        db.save
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        for size in (1000, 1_000_000):  # one fails as the file closes, and one before
            try:
                db.save({str(old_file)!r}, {{"x": np.zeros(size)}})
            except OSError as error:
                print(errno.errorcode[error.errno], error.filename)
    """
    assert run_child(code).splitlines() == [f"EFBIG {old_file}"] * 2


def test_an_interrupt(old_file, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        db.save(old_file, {"x": GOOD}, durable=True)


@posix
def test_a_process_that_dies_in_the_middle(path):
    db.save(path, {"old": GOOD})
    code = f"""if True:
        import resource, signal, numpy, dlpack_bridge as db
        db.save
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        db.save({str(path)!r}, {{"x": numpy.zeros(1_000_000)}})
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGXFSZ
    assert np.array_equal(db.load(path)["old"], GOOD)
    if has_unnamed_files(path.parent):
        assert os.listdir(path.parent) == [path.name]


def has_unnamed_files(folder):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
    except (AttributeError, OSError):
        return False
    return True


def test_a_system_without_unnamed_files(path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    db.save(path, {"old": GOOD})
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        db.save(path, {"new": GOOD}, durable=True)
    assert list(db.load(path)) == ["old"]
    assert os.listdir(path.parent) == [path.name]


@posix
def test_readers_never_see_half_a_save(path):
    def save_then_load(number):
        db.save(path, {"a": np.full(50_000, number), "b": np.full(50_000, number)})
        return np.unique(list(map(np.asarray, db.load(path).values()))).size

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_then_load, range(40))) == {1}


@posix
def test_a_durable_save_syncs_the_whole_file_and_then_its_folder(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), path.exists())))
    db.save(path, {"x": GOOD}, durable=True)
    assert [(status.st_ino, status.st_size, renamed) for status, renamed in synced] == [
        (place.stat().st_ino, place.stat().st_size, place != path) for place in (path, path.parent)
    ]


@posix
def test_links_and_permissions_are_kept(path):
    path.with_name("ordinary").touch()
    db.save(path, {})
    assert path.stat().st_mode == path.with_name("ordinary").stat().st_mode
    path.chmod(0o660)
    (link := path.with_name("x" * 255)).symlink_to(path)
    db.save(link, {"x": GOOD})
    assert link.is_symlink()
    assert list(db.load(path)) == ["x"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o660


@posix
def test_only_a_regular_file_is_replaced(path):
    with pytest.raises(FileNotFoundError) as caught:
        db.save(path / "inside", {})
    assert caught.value.filename == str(path / "inside")
    with pytest.raises(IsADirectoryError):
        db.save(path.parent, {})
    os.mkfifo(path)
    with pytest.raises(OSError, match="regular file"):
        db.save(path, {})
    assert path.is_fifo()


superuser = pytest.mark.skipif(
    os.name != "posix" or os.geteuid() != 0, reason="only root can make another user's file"
)


def access(path):
    status = path.stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


@superuser
def test_owner_and_group_are_kept(path):
    db.save(path, {})
    os.chown(path, 1234, 5678)
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    for name in (path, link):
        db.save(name, {"x": GOOD})
        assert access(path) == (1234, 5678, 0o640)


@superuser
@pytest.mark.parametrize(("groups", "group"), [([5678], 5678), ([], 4321)])
def test_an_ordinary_user_keeps_what_the_system_allows(groups, group, path):
    db.save(path, {})
    os.chown(path, 1234, 5678)
    path.chmod(0o666)
    path.parent.chmod(0o777)
    run_child(f"""
        import os
        os.chdir({str(path.parent)!r})
        db.save("imports", {{"x": np.arange(3)}})
        os.setgroups({groups}), os.setgid(4321), os.setuid(4321)
        db.save({path.name!r}, {{"x": np.arange(3)}})
    """)
    assert access(path) == (4321, group, 0o666)
    assert np.array_equal(db.load(path)["x"], GOOD)


@pytest.mark.skipif(sys.platform != "linux", reason="sets a Linux access control list")
def test_an_access_control_list_is_kept(path):
    db.save(path, {})
    nobody = 2**32 - 1
    entries = [(1, 6, nobody), (2, 6, 1234), (4, 0, nobody), (16, 6, nobody), (32, 0, nobody)]
    granted = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *each) for each in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", granted)
    except OSError:
        pytest.skip("the file system has no access control lists")
    db.save(path, {"x": GOOD})
    assert os.getxattr(path, "system.posix_acl_access") == granted
