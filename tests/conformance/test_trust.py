"""A pass means something: faults fail a run, limits do not, and the report says what it saw."""

import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest

from dlpack_bridge._tools.cli import main
from dlpack_bridge.conformance import Forged, Library, check, replay
from tests.conformance import mutants, toy
from tests.conformance.mutants import FIELDS, SLIPS, WIDTHS, Mutant, first_broken_rule

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and caps memory")


def target(name):
    return f"{__name__}:{name}"


def faulty(way, change, guard=lambda fields: True):
    return toy.library(Mutant("", way, change, guard))


def narrow(way, field, bits):
    return faulty(way, lambda fields: WIDTHS[field](fields, lambda n: mutants.cut(n, bits, True)))


def copying(library):
    def from_dlpack(x):
        return toy.Array(np.array(library.from_dlpack(x).values, order="C"), toy.Sound())

    return replace(library, from_dlpack=from_dlpack)


def is_strided(fields):
    return fields.strides != toy.row_major(fields.shape)


FORGETS_STRIDES = faulty("export", FIELDS["row-major strides"])
REVERSES = faulty("import", SLIPS["reverses the axes"], lambda fields: len(fields.shape) >= 5)
SHORT_AXES = narrow("export", "extents", 8)
SHORT_STRIDES = narrow("import", "byte strides", 16)
INT_STRIDES = narrow("export", "byte strides", 32)
SLIPS_ON_STRIDES = faulty("import", SLIPS["raises NameError"], is_strided)
COPIES = copying(toy.SOUND)
COPIES_INT_COUNTS = copying(narrow("import", "the element count", 32))
MAKES_SHORT_AXES = Library(name="", from_numpy=lambda a: a[tuple(slice(n % 256) for n in a.shape)])


@pytest.mark.parametrize(
    ("name", "rule", "words"),
    [
        ("FORGETS_STRIDES", "consumer.strides", "after the import, exported wrong values"),
        ("REVERSES", "consumer.ranks", "rank=5"),
        ("SHORT_AXES", "producer.long-axes", "exported shape (262,) as (6,)"),
        ("SHORT_STRIDES", "consumer.far-strides", "strides=(8195,)"),
        ("INT_STRIDES", "consumer.far-strides", "strides=(536870915,)"),
        ("SLIPS_ON_STRIDES", "consumer.strides", "raised NameError: a slip"),
        ("COPIES_INT_COUNTS", "consumer.large-counts", "imported shape (4294967302,) as (6,)"),
        ("MAKES_SHORT_AXES", "producer.long-axes", "from_numpy made shape (262,) as (6,)"),
    ],
)
def test_a_fault_fails_the_run(name, rule, words, capsys):
    assert main(["check", target(name), "--only", rule, "-q"]) == 1
    assert words in capsys.readouterr().out


@pytest.mark.parametrize("name", [target("COPIES"), "tests.conformance.toy:SOUND"])
def test_a_sound_library_passes(name):
    assert first_broken_rule(name, examples=20) is None


def test_there_are_enough_mutants_and_a_seed_fixes_them():
    names = [[mutant.name for mutant in mutants.mutants(seed)] for seed in (0, 0, 1)]
    assert (names[0] == names[1] != names[2], len({*names[0]}) >= 100) == (True, True)


@pytest.mark.parametrize("number", range(1, 60, 5))
def test_a_sample_of_the_mutants_is_caught(number):
    assert first_broken_rule(mutants.target(0, number), examples=5)


def raising(kind):
    return faulty("import", mutants.raising(kind), is_strided)


BUGS = [NameError, UnboundLocalError, AttributeError, ImportError, RecursionError, SystemError]
REFUSALS = [BufferError, KeyError, NotImplementedError, AssertionError, MemoryError]
globals().update({kind.__name__ + "s": raising(kind) for kind in [*BUGS, *REFUSALS]})


@pytest.mark.parametrize("kind", BUGS)
def test_a_bugs_exception_is_no_refusal(kind):
    with pytest.raises(AssertionError, match=kind.__name__):
        replay(target(f"{kind.__name__}s"), "consumer.strides", shape=(3,), strides=(2,))


@pytest.mark.parametrize("kind", REFUSALS)
def test_any_other_exception_is_a_refusal(kind):
    assert replay(target(f"{kind.__name__}s"), "consumer.strides", shape=(3,), strides=(2,)) is None


def out_of_memory(array):
    raise MemoryError


CANNOT_READ = replace(toy.SOUND, to_numpy=out_of_memory)


def test_an_imported_tensor_may_be_too_large_to_read_only_if_it_is_large():
    assert replay(target("CANNOT_READ"), "consumer.strides", shape=(3,), strides=(2**28,)) is None
    with pytest.raises(AssertionError, match="imported it, but to_numpy raised MemoryError"):
        replay(target("CANNOT_READ"), "consumer.strides", shape=(3,), strides=(2,))


SLIPS_ON_NULL = faulty("import", SLIPS["raises NameError"], lambda fields: not fields.data)


def test_a_malformed_tensor_may_be_refused_with_anything():
    assert replay(target("SLIPS_ON_NULL"), "consumer.null-data", data=None) is None


class OnlyLends(Forged.with_table()):
    def _table_export(self):
        raise BufferError("it can only be borrowed")


LENDS_WRONG_VALUES = Library(
    name="",
    from_numpy=np.asarray,
    to_numpy=lambda _: np.zeros((2, 3), "f"),
    samples={"lent": OnlyLends},
)


def test_a_refusal_by_one_slot_of_a_table_does_not_hide_wrong_values_from_the_other():
    with pytest.raises(AssertionError, match="exported wrong values"):
        replay(target("LENDS_WRONG_VALUES"), "table.samples", sample="lent")


def only(holds, **declared):
    def held(array):
        if not holds(array.values):
            raise ValueError("not held")
        return array

    return Library(
        name="limited",
        from_dlpack=lambda x: held(toy.SOUND.from_dlpack(x)),
        from_numpy=lambda source: held(toy.SOUND.from_numpy(source)),
        to_numpy=toy.SOUND.to_numpy,
        **declared,
    )


def is_vector(values):
    return values.ndim == 1 and values.dtype == "int64" and values.flags.c_contiguous


VECTORS = only(is_vector, ranks=(1, 1), dtypes=["int64"], layouts="contiguous")
UNDECLARED_VECTORS = only(is_vector)
IMAGES = only(lambda x: x.ndim == 4 and x.dtype == bool, ranks=(4, 4), dtypes=[np.bool_])
FLATTENS = replace(
    faulty("import", lambda f: {"shape": [f.count], "strides": [1]}, lambda f: len(f.shape) > 1),
    ranks=(1, 1),
)
NOTHING = only(lambda values: False)


@pytest.mark.parametrize(
    ("name", "rank", "dtype"), [("VECTORS", 1, "int64"), ("IMAGES", 4, "bool")]
)
def test_a_declared_limit_passes_and_the_rules_still_apply(name, rank, dtype):
    report = check(target(name), examples=10)
    assert report.failures() == ()
    assert {(each.ranks, each.dtypes) for each in report.exercised} == {((rank,), (dtype,))}
    statuses = {result.rule.id: result.status for result in report.results}
    for rule in "zero-d", "byte-offset", "keeps-alive", "major-version", "far-offset", "declared":
        assert statuses[f"consumer.{rule}"] == "pass"
    assert statuses["producer.deleter-frees"] == statuses["producer.lifetime"] == "pass"


def test_an_undeclared_limit_fails_and_so_does_a_wrong_value_outside_a_declared_one():
    assert check(target("UNDECLARED_VECTORS"), only="consumer.plain").failures()
    (result,) = check(target("FLATTENS"), only="consumer.ranks").failures()
    assert "imported shape (3, 2) as (6,)" in result.messages[0]


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"ranks": 1}, "give (fewest, most)"),
        ({"ranks": (3, 1)}, "give (fewest, most)"),
        ({"ranks": range(1, 5)}, "give (fewest, most)"),
        ({"dtypes": "float32"}, "give names"),
        ({"dtypes": []}, "give names"),
        ({"dtypes": ["flaot32"]}, "dtypes has 'flaot32'; use any of float32"),
        ({"layouts": "C"}, "use one of ['contiguous'"),
    ],
)
def test_a_wrong_declaration_is_named(declared, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Library(name="", **declared)


def test_a_run_in_which_nothing_got_through_does_not_pass(tmp_path, capsys):
    (known := tmp_path / "known.txt").write_text("consumer.plain\nproducer.capsule\n")
    report = check(target("NOTHING"), known_failures=known, examples=5)
    assert [result.rule.id for result in report.failures()] == ["run.exercised"]
    assert str(report).startswith("limited\nExercised: no tensor.\n")
    known.write_text("run.exercised\n")
    assert main(["check", "numpy", "--known-failures", str(known)]) == 2
    assert "which no run may fail" in capsys.readouterr().err


def test_the_report_opens_with_what_was_exercised_and_skipped():
    chosen = ["consumer.far-offset", "consumer.lanes", "producer.strides", "table.header"]
    report = check("tests.conformance.toy:SOUND", only=chosen)
    imported, again, exported = report.exercised
    assert (imported.way, imported.ranks, len(imported.dtypes)) == ("imported", (2,), 14)
    assert (imported.largest_offset, again.tensors) == (2**32 + 256, imported.tensors)
    assert exported.layouts == ("row-major",)  # as its from_numpy copies
    text = str(report)
    assert text.startswith(
        "toy\nExercised, with the right values:\n  imported: 45 tensors of rank 2"
    )
    assert "Rules that were skipped:\n  refused with BufferError: the toy has no such dtype" in text
    assert "  the library's arrays have no C exchange table\n    table.header\n" in text
    assert "     60  refused with BufferError: the toy has no such dtype or device\n" in text
    written = json.loads(report.to_json())
    assert written["exercised"][0]["tensors"] == written["results"][2]["passed"] == 45
    assert "Exercised, with the right values" in report.to_junit()


NARROWS = faulty("import", FIELDS["32 bits for 64"])


def test_a_wrong_dtype_is_held_against_the_rule_for_dtypes_alone():
    report = check(target("NARROWS"), only=["consumer.dtypes", "consumer.strides"])
    dtypes, strides = report.results
    assert (dtypes.status, strides.status) == ("fail", "pass")
    assert any("already breaks consumer.dtypes" in reason for reason, _ in strides.skipped)
