"""The suite finds the frameworks' known faults by itself, and passes what they do right.

A fault is expected only in the release in which it was seen.
"""

import importlib.util
from pathlib import Path

import pytest

from dlpack_bridge.conformance import check
from dlpack_bridge.conformance._known import KNOWN
from tests.conformance import confirm
from tests.support import need

FAULTS = {
    ("numpy", "2.4."): {"consumer.bad-shape": "SIGSEGV", "consumer.long-chain": "SIGSEGV"},
    ("torch", "2.13."): {
        "consumer.negative-strides": "SIGABRT",
        "consumer.any-tensor": "shape=(2,), strides=(-1,)",
        "consumer.forwards-flags": "lost READ_ONLY",
        "producer.copied-flag": "IS_COPIED is clear on a copy",
        "producer.samples": "sample='negated': exported wrong values",
        "table.samples": "sample='conjugated': exported wrong values",
        "table.import-refusal": "ran 0 times",
    },
    ("jax", "0.10."): {
        "consumer.null-deleter": "SIGABRT",
        "consumer.dtypes": "imported int64 as int32",
        "consumer.copy": "copy=True shares",
    },
    ("tensorflow", "2.22."): {
        "consumer.alignment": "IsAligned",
        "consumer.lanes": "wrong values",
        "producer.cpu-request": "RuntimeError",
    },
    ("mlx", "0.32."): {
        "consumer.dtypes": "imported float64 as float32",
        "consumer.major-version": "accepted major version 2",
        "consumer.renames": "named b'dltensor'",
    },
    ("onnxruntime", "1.32."): {
        "producer.keywords": "max_version",
        "producer.lifetime": "freed the data",
    },
    ("paddle", "3.3."): {
        "consumer.byte-offset": "wrong values",
        "consumer.negative-strides": "MemoryError",
        "consumer.null-context": "ran 0 times",
        "producer.device": "None",
    },
    ("pyarrow", "27."): {
        "consumer.legacy": "refused",
        "producer.inexpressible": "spacing=5",
        "producer.strides": "with copy=True",
    },
    ("array_api_strict", "2."): {"consumer.bad-shape": "SIGSEGV"},
    ("drjit", "1.5."): {"consumer.major-version": "accepted major version 2"},
    ("tvm_ffi", "0.1.16"): {
        "consumer.major-version": "accepted major version 2",
        "consumer.table-version": "major version is not 1",
        "producer.copy-true": "did not copy",
        "producer.device-request": "gave (1, 0)",
        "producer.legacy": "AttributeError",
    },
    ("warp", "1.20."): {
        "consumer.byte-offset": "wrong values",
        "consumer.lanes": "wrong values",
        "producer.inexpressible": "spacing=5",
    },
}
SOUND = ["producer.capsule", "producer.dtypes", "producer.deleter-frees", "consumer.plain",
         "consumer.deletes-once"]  # fmt: skip


@pytest.mark.parametrize(("name", "release"), FAULTS)
def test_known_faults_are_found(name, release):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"{name} is not installed")
    faults = FAULTS[name, release]
    report = check(name, only=[*faults, *SOUND])
    if not report.version.startswith(release):
        pytest.skip(f"the faults are those of {name} {release}, not {report.version}")
    results = {result.rule.id: result for result in report.results}
    for rule, words in faults.items():
        assert results[rule].broken, results[rule]
        assert any(words in message for message in results[rule].messages), results[rule]
    assert [results[rule].status for rule in SOUND] == ["pass"] * len(SOUND)


def statuses(target, *only):
    return {result.rule.id: result.status for result in check(target, only=only).results}


def test_nanoarrow_is_not_blamed_for_refusing_matrices():
    need("nanoarrow")
    rules = "producer.capsule", "consumer.plain", "*.declared", "*.ranks", "consumer.deletes-once"
    assert {*statuses("nanoarrow", *rules).values()} == {"pass"}


def test_nanobind_meets_the_versioned_struct_that_it_asks_for_second():
    need("nanobind")
    importlib.import_module("tests.conformance.with_nanobind")
    found = statuses("tests.conformance.with_nanobind:library", "*or-version", "consumer.read-only")
    assert [*found.values()] == ["pass", "fail", "pass"]


def test_a_library_that_copies_the_gaps_is_not_blamed_for_the_cap():
    """MLX crashes when it cannot allocate them, and is right when it can."""
    need("mlx.core")
    (result,) = check("mlx", only="consumer.far-strides").results
    assert (result.status, result.passed > 10) == ("pass", True)
    assert any("too large" in reason for reason, _ in result.skipped)


def test_each_broken_must_of_the_scoreboard_has_a_script_that_shows_it():
    page = (Path(__file__).parents[2] / "docs/reference/scoreboard.md").read_text("utf-8")
    rows = [line.strip("| ").split(" | ") for line in page.splitlines()]
    names = next(row[2:] for row in rows if row[:2] == ["rule", "level"])
    broken = {
        (name, row[0].strip("`"))
        for row in rows
        if row[0].startswith("`") and row[1:2] == ["must"]
        for name, cell in zip(names, row[2:], strict=True)
        if cell.startswith("**")
    }
    assert broken == confirm.confirmed()
    assert {"nanobind", "array_api_strict", "drjit", "nanoarrow"} < {*names}


def test_a_release_that_cannot_import_is_described_as_no_consumer(monkeypatch):
    assert KNOWN["numpy"].library().from_dlpack
    monkeypatch.delattr("numpy.from_dlpack")
    assert KNOWN["numpy"].library().from_dlpack is None
