"""The code in the README, the docs and the docstrings runs, and the reference is complete."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import numpy
import pytest

import dlpack_bridge as db
from tests.support import need, run_child

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
MODULES = [
    "",
    *(".abi", ".conformance", ".conformance.plugin", ".conformance.strategies", ".devices.cuda"),
    *(".integrations.executorch", ".integrations.onnxruntime", ".integrations.torch", ".testing"),
]


def code_in(page, *, gpu):
    """A page's blocks share a namespace. Those after a <!-- gpu --> line need one."""
    blocks = re.findall(r"(<!-- gpu -->\n)?^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    return "\n".join(code for marked, code in blocks if bool(marked) == gpu)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors_in(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=page.name + "-gpu" * gpu, marks=[pytest.mark.gpu] * gpu)
        for page in sorted(PAGES)
        for gpu in (False, True)
        if (code := code_in(page, gpu=gpu))
    ],
)
def test_code_blocks_run(code, tmp_path):
    for module in re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE):
        need(module)
    (tmp_path / "page.py").write_text(code)
    script = (
        f"import os, runpy; os.chdir({str(tmp_path)!r}); runpy.run_path('page.py'); print('ran')"
    )
    assert run_child(script).endswith("ran")


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", prose_of(page))
    for target, anchor in links:
        path = page.parent / (target or page.name)
        assert path.exists(), target
        assert not anchor or anchor in anchors_in(path), f"{target}#{anchor}"


def test_docstring_examples(tmp_path, monkeypatch):
    need("torch")
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner()
    for name in db.__all__:
        namespace = {"numpy": numpy, **{each: getattr(db, each) for each in db.__all__}}
        text = inspect.getdoc(getattr(db, name))
        runner.run(doctest.DocTestParser().get_doctest(text, namespace, name, None, 0))
    assert (runner.failures, runner.tries > 5) == (0, True)


@pytest.mark.parametrize("suffix", MODULES)
def test_every_public_name_is_documented(suffix):
    if ".integrations" in suffix:
        need(suffix.rpartition(".")[2])
    module = importlib.import_module(f"dlpack_bridge{suffix}")
    reference = (ROOT / "docs/reference/api.md").read_text()
    for name in module.__all__:
        value = getattr(module, name)
        assert re.search(rf"`[\w.@]*\b{name}\b", reference), name
        assert not callable(value) or inspect.getdoc(value), name
        for member, attribute in vars(value).items() if isinstance(value, type) else ():
            if member[0] != "_" and (callable(attribute) or isinstance(attribute, property)):
                assert inspect.getdoc(attribute), f"{name}.{member}"
