"""A library with no Python: the example, and twins of it that each have one fault."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest

from dlpack_bridge._tools.cli import main
from dlpack_bridge.conformance import check
from tests.kernels import building

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="builds a shared object")
EXAMPLE = (Path(__file__).parents[2] / "examples/tiny_library.c").read_text()


@pytest.fixture
def build(tmp_path):
    def build(*changes, flags=()):
        code = EXAMPLE
        for old, new in changes:
            assert old in code
            code = code.replace(old, new)
        (source := tmp_path / "tiny.c").write_text(code)
        return building.build(source, tmp_path, *flags)

    return build


def test_the_example_passes(build):
    report = check(build(flags=[*building.WARNINGS, "-pedantic"]), examples=20)
    assert (report.library, report.version, report.failures("should")) == ("tiny", "1.0", ())
    imported, again, exported = report.exercised
    assert (imported.ranks, again.longest_axis > 2**32) == (tuple(range(9)), True)
    assert len(exported.dtypes) == 14
    statuses = {result.rule.id: (result.status, *result.messages) for result in report.results}
    assert statuses["producer.deleter-frees"] == statuses["consumer.major-version"] == ("pass",)
    assert "Python protocol" in statuses["consumer.renames"][1]


@pytest.mark.parametrize(
    ("old", "new", "rule", "words"),
    [
        ("int64_t offset = 0;", "int32_t offset = 0;", "consumer.far-strides", "strides=("),
        ("dlb_first_element(&tensor->dl_tensor)", "tensor->dl_tensor.data", "consumer.byte-offset",
         "imported wrong values"),
        ("= like->shape[axis];\n        array->s",
         "= (uint16_t)like->shape[axis];\n        array->s",
         "consumer.long-axes", "(65542,) as (6,)"),
        (".strides = array->strides", ".strides = NULL", "consumer.strides", "after the import"),
        ("give_back(tensor);\n        return", "return", "consumer.refusal-deletes", "ran 0 times"),
        ("release(tensor->manager_ctx);", "", "producer.deleter-frees", "never freed"),
        ("if (tensor->deleter) tensor", "tensor", "consumer.null-deleter", "SIGSEGV"),
        ("max_ndim = MAX_NDIM", "max_ndim = 9", "consumer.declared", "{'rank': 9} is declared"),
    ],
)  # fmt: skip
def test_a_faulty_twin_fails(old, new, rule, words, build, capsys):
    assert main(["check", str(build((old, new))), "--only", rule, "-q"]) == 1
    assert words in capsys.readouterr().out


def test_a_reproduction_runs_from_the_folder_of_the_object(build, tmp_path, monkeypatch):
    build(("dlb_first_element(&tensor->dl_tensor)", "tensor->dl_tensor.data"))
    monkeypatch.chdir(tmp_path)
    (result,) = check("tiny.so", only="consumer.byte-offset").results
    child = subprocess.run([sys.executable, "-c", result.reproduction], capture_output=True)
    assert b"imported wrong values" in child.stderr


def test_a_library_of_the_legacy_struct_alone(build):
    built = build(
        ("DLManagedTensorVersioned", "DLManagedTensor"),
        ("dlb_suite_import(", "dlb_suite_import_legacy("),
        ("dlb_suite_export(", "dlb_suite_export_legacy("),
        ("dlb_validate_managed(tensor,", "dlb_validate(&tensor->dl_tensor, 0,"),
        ("tensor->flags &", "0 &"),
        (".version = {1, 3},", ""),
        (".flags = array->flags,", ""),
    )
    report = check(built, only=["*.strides", "*-version", "consumer.deletes-once", "*.lifetime"])
    assert (report.failures(), len(report.exercised)) == ((), 3)
    assert "the library asks only for the legacy struct" in str(report)


@pytest.mark.parametrize(
    ("missing", "ways"),
    [
        ("import", ["exported"]),
        ("export", ["imported"]),
        ("about", ["imported", "exported after an import", "exported"]),
    ],
)
def test_an_optional_function_may_be_missing(missing, ways, build):
    built = build((f"dlb_suite_{missing}(", "unused("))
    report = check(built, only=["consumer.plain", "producer.capsule"])
    assert report.failures() == ()
    assert [each.way for each in report.exercised] == ways
    assert report.library == ("tiny.so" if missing == "about" else "tiny")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([("dlb_suite_read(", "unused(")], "it exports no dlb_suite_read"),
        ([("dlb_suite_import(", "a("), ("dlb_suite_create(", "b(")], "neither an import, nor"),
        ([('"any"', '"all"')], "layouts is 'all'"),
        ([("float64 int32", "double64")], "dtypes has 'double64'"),
    ],
)
def test_an_incomplete_object_is_named(changes, message, build, capsys):
    assert main(["check", str(build(*changes))]) == 2
    assert message in capsys.readouterr().err


def test_a_path_that_is_no_shared_object(tmp_path, capsys):
    assert main(["check", str(tmp_path / "absent.so")]) == 2
    assert "absent.so: there is no such file" in capsys.readouterr().err
    assert main(["check", __file__]) == 2
    assert "cannot load" in capsys.readouterr().err


def test_the_header_exports_the_functions_from_cpp(tmp_path):
    code = "#include <dlpack_bridge/conformance.h>\nvoid dlb_suite_free(void *) {}\n"
    (source := tmp_path / "subject.cpp").write_text(code)
    assert ctypes.CDLL(str(building.build(source, tmp_path, *building.WARNINGS))).dlb_suite_free
