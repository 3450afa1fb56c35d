"""The whole grid through the bridge, and enough of it directly to show that the oracle works."""

import json
import os
import signal
import sys
import textwrap
from xml.etree import ElementTree

import pytest

from dlpack_bridge._adapters.registry import BUILT_IN
from dlpack_bridge._tools.cli import main
from dlpack_bridge._tools.matrix import runner
from dlpack_bridge._tools.matrix.cell import RIGHT, Cell, Verdict
from dlpack_bridge._tools.matrix.grid import LAYOUTS
from dlpack_bridge._tools.matrix.report import Report
from dlpack_bridge.conformance._frameworks import DTYPES, FRAMEWORKS
from tests.support import need


def worth_running(mode, cell):
    """Every direct crash costs a process, so only a cross-section of those calls is made."""
    return (
        mode == "bridge"
        or cell.dtype == "float32"
        or (cell.layout == "contiguous" and cell.source in ("numpy", "torch", "jax", "tvm_ffi"))
        or (cell.layout == "misaligned" and cell.source == "numpy" and cell.target != "tensorflow")
    )


@pytest.fixture(scope="module")
def report():
    need("ml_dtypes")
    everything = os.environ.get("DLPACK_BRIDGE_REQUIRE_ALL") == "1"
    return runner.run(FRAMEWORKS if everything else None, keep=worth_running)


def test_the_bridge_is_right_in_every_cell(report):
    assert not report.failures(), str(report)
    assert not report.totals("bridge")["unbuilt"]


def test_the_grid_is_really_crossed(report):
    arrived = [cell for cell, each in report.verdicts["bridge"].items() if each.outcome in RIGHT]
    names = list(report.versions)
    assert {cell[:2] for cell in arrived} == {(a, b) for a in names for b in names}
    assert {cell.layout for cell in arrived} == set(LAYOUTS)
    for name in names:
        dtypes = set(FRAMEWORKS[name].dtypes)
        assert {cell.dtype for cell in arrived if cell.source == name} == dtypes
    plain = [name for name in LAYOUTS if name != "byte-swapped"]
    assert {(layout, dtype) for layout in plain for dtype in DTYPES} < {c[2:] for c in arrived}


def test_what_the_direct_call_shares_safely_is_shared(report):
    assert report.totals("direct")["shared"]
    # A later write would do harm in these pairs, which a cell cannot show.
    changing = [name for name in FRAMEWORKS if not FRAMEWORKS[name].immutable]
    unsafe = {(source, target) for source in changing for target in ("jax", "tensorflow")}
    unsafe |= {("mlx", target) for target in ("torch", "paddle", "warp", "onnxruntime", "tvm_ffi")}
    assert {cell[:2] for cell in report.needless_copies()} <= {("jax", "tensorflow"), *unsafe}


def test_what_the_bridge_refuses_does_not_work_directly_either(report):
    for cell, direct in report.verdicts["direct"].items():
        if report.verdicts["bridge"][cell].outcome == "unsupported":
            assert direct.outcome not in RIGHT, cell


def test_every_adapter_for_host_memory_is_in_the_grid():
    targets = {name for name, adapter in BUILT_IN.items() if adapter._is_target}
    assert targets - set(FRAMEWORKS) == {"cupy", "opencl"}  # which take no host memory


# Each line is the evidence for a limit or a repair in an adapter, and that the oracle sees
# such faults: source, target, layout, dtype, then the outcomes directly and through the bridge.
FACTS = """
    numpy       torch        reversed      float32     crash        copied
    numpy       torch        misaligned    complex128  crash        copied
    jax         torch        contiguous    float32     unprotected  copied
    numpy       jax          contiguous    int64       recast       unsupported
    tensorflow  jax          contiguous    float32     shared       shared
    numpy       tensorflow   transposed    float32     refused      copied
    torch       tensorflow   offset        float32     crash        copied
    numpy       tensorflow   read-only     float32     refused      copied
    jax         tensorflow   contiguous    float32     shared       copied
    jax         tensorflow   contiguous    float8_e5m2 refused      copied
    tensorflow  torch        contiguous    float32     unprotected  copied
    numpy       mlx          contiguous    float32     copied       copied
    numpy       mlx          reversed      float32     refused      copied
    numpy       mlx          contiguous    float64     recast       copied
    numpy       mlx          contiguous    complex128  recast       unsupported
    mlx         mlx          stepped       float32     copied       shared
    mlx         paddle       offset        float32     wrong        copied
    numpy       paddle       stepped       float32     shared       shared
    numpy       paddle       reversed      float32     error        copied
    numpy       paddle       misaligned    complex128  crash        copied
    numpy       paddle       misaligned    complex64   shared       shared
    numpy       paddle       read-only     float32     unprotected  copied
    numpy       paddle       contiguous    uint16      recast       unsupported
    paddle      jax          contiguous    float32     refused      copied
    mlx         warp         offset        float32     wrong        copied
    numpy       warp         reversed      float32     shared       shared
    numpy       warp         scalar        float32     unsupported  unsupported
    numpy       warp         five-axes     float32     unsupported  unsupported
    jax         warp         contiguous    float32     unprotected  copied
    warp        numpy        record-field  float32     wrong        copied
    pyarrow     numpy        record-field  float32     wrong        copied
    jax         pyarrow      contiguous    float32     refused      shared
    numpy       pyarrow      read-only     float32     shared       shared
    numpy       pyarrow      reversed      float32     refused      copied
    numpy       onnxruntime  transposed    float32     refused      copied
    numpy       onnxruntime  misaligned    float64     shared       shared
    jax         onnxruntime  contiguous    float32     unprotected  copied
    tvm_ffi     onnxruntime  contiguous    int4        shared       shared
    numpy       tvm_ffi      reversed      float32     shared       shared
    numpy       tvm_ffi      read-only     float32     refused      copied
    torch       tvm_ffi      contiguous    int4        recast       copied
"""


@pytest.mark.parametrize("fact", [" ".join(line.split()) for line in FACTS.strip().splitlines()])
def test_a_cell_has_its_recorded_outcomes(report, fact):
    *fields, direct, bridge = fact.split()
    cell = Cell(*fields)
    if not {cell.source, cell.target} <= set(report.versions):
        pytest.skip("a framework is not installed")
    found = [report.verdicts[mode][cell] for mode in ("direct", "bridge")]
    assert [each.outcome for each in found] == [direct, bridge], found


@pytest.fixture
def sabotage(tmp_path, monkeypatch):
    """Runs code at the start of every worker."""

    def install(code):
        prelude = "import os, threading, numpy as np, dlpack_bridge as db\n"
        (tmp_path / "sitecustomize.py").write_text(prelude + textwrap.dedent(code))
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(
    ("convert", "outcome"),
    [
        ("x[::-1]", "wrong"),
        ("x[None]", "wrong"),
        ("x.astype(float)", "recast"),
        ("x.copy()", "misexplained"),
        ("np.asarray(db.from_pointer(x.ctypes.data, x.shape, x.dtype))", "unprotected"),
        ("db.require(x, dtype='bool'); db.explain = lambda *_: db.Plan('refuse', ())", "refused"),
        ("1 / 0", "error"),
        ("os.abort()", "crash"),
    ],
)
def test_a_faulty_bridge_is_caught(sabotage, capsys, convert, outcome):
    sabotage(f"db.convert = lambda x, to, copy=None: {convert}")
    command = "matrix numpy --layouts read-only --dtypes float32 --no-direct -q"
    assert main(command.split()) == 1
    assert f"FAILED numpy to numpy, read-only float32: {outcome}" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="forks only on Linux")
@pytest.mark.parametrize(("threaded", "starts"), [(False, 1), (True, 3)])
def test_the_run_goes_on_after_a_crash(sabotage, tmp_path, threaded, starts):
    sabotage(f"""
        open({str(tmp_path / "starts")!r}, "a").write(".")
        if {threaded}:
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        real = np.from_dlpack
        np.from_dlpack = lambda x: os.abort() if x.itemsize == 2 else real(x)
    """)
    report = runner.run(["numpy"], ["contiguous"], ["float16", "int8", "int16", "int32"])
    killed = ("crash", f"killed by {signal.SIGABRT.name}")
    assert list(report.verdicts["direct"].values()) == [killed, ("shared", "")] * 2
    assert len((tmp_path / "starts").read_text()) == starts


def test_a_framework_that_cannot_be_imported(sabotage, capsys):
    sabotage("""
        import sys
        for name in "torch jax tensorflow mlx paddle warp pyarrow onnxruntime tvm_ffi".split():
            sys.modules[name] = None
    """)
    need("pyarrow")
    assert main(["matrix", "--dtypes", "int8", "-q"]) == 0
    assert "left out: pyarrow (ModuleNotFoundError" in capsys.readouterr().out
    assert main(["matrix", "numpy", "pyarrow", "-q"]) == 2
    assert "cannot import pyarrow" in capsys.readouterr().err


def test_both_modes_count_the_same_cells():
    outcomes = {
        "float32": ("shared", "shared"),
        "int8": ("refused", "copied"),
        "int64": ("recast", "unsupported"),  # no call could deliver it
        "bool": ("copied", "unsupported"),  # the direct call shows that one could
    }
    report = Report(("direct", "bridge"))
    for dtype, pair in outcomes.items():
        for mode, outcome in zip(report.verdicts, pair, strict=True):
            report.verdicts[mode][Cell("numpy", "jax", "contiguous", dtype)] = Verdict(outcome)
    direct, bridge = (report.score(mode, cells) for mode, cells in report.verdicts.items())
    assert (direct.right, direct.counted, direct.worst.label) == (2, 3, "silently wrong")
    assert (bridge.right, bridge.counted) == (2, 3)


def test_the_command_writes_a_table_json_and_a_heat_map(tmp_path, capsys):
    need("pyarrow")
    paths = tmp_path / "grid.json", tmp_path / "grid.svg"
    command = "matrix numpy pyarrow --layouts contiguous reversed --dtypes int8 bool"
    assert main([*command.split(), "--json", str(paths[0]), "--svg", str(paths[1])]) == 0
    out, err = capsys.readouterr()
    rows = [line.split() for line in out.splitlines() if line.startswith("numpy  ")]
    assert rows == [["numpy", "100", "50-"], ["numpy", "100", "100"]]
    assert "[20/20]" in err

    written = json.loads(paths[0].read_text())
    assert written["totals"]["bridge"] == {"shared": 7, "copied": 1, "unsupported": 2}
    (cell,) = (each for each in written["cells"] if each["direct"]["outcome"] == "refused")
    assert [cell[field] for field in Cell._fields] == ["numpy", "pyarrow", "reversed", "int8"]
    texts = [node.text for node in ElementTree.parse(paths[1]).iter()]
    assert (texts.count("50"), texts.count("100")) == (1, 7)
    assert "87% right: 7 of 8 hand-offs" in texts


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("keras", "unknown framework 'keras'; use any of numpy, torch"),
        ("--layouts diagonal", "unknown layout 'diagonal'; use any of contiguous"),
        ("--dtypes float7", "unknown dtype 'float7'"),
        ("--svg no/such/folder.svg", "give a file in a folder that exists"),
    ],
)
def test_a_wrong_call_exits_2(arguments, message, capsys):
    assert main(["matrix", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
