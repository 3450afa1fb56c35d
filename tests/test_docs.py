"""The code in the README, the docs and the docstrings runs, and the reference is complete."""

import dataclasses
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


def is_record(cls):
    """Whether it is a result that users only read. Its docstring lists `Attributes` instead."""
    has_fields = dataclasses.is_dataclass(cls) or issubclass(cls, tuple)
    return has_fields and cls.__name__ not in ("Device", "Library")


def public_callables():
    """Each public function and class, and each public method that takes a parameter."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"dlpack_bridge{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
                continue
            found[f"db{suffix}.{name}"] = module, value
            for member in vars(value) if isinstance(value, type) else ():
                method = getattr(value, member, None)
                is_public = member[0] != "_" or member == "__call__"
                if is_public and callable(method) and parameters_of(method):
                    found[f"db{suffix}.{name}.{member}"] = module, method
    return found


def parameters_of(value):
    # Pytest fills in a fixture's parameters. Users get these classes from other calls.
    if getattr(value, "__name__", "") in ("dlpack_rule", "Method", "Program", "Tensor"):
        return []
    if isinstance(value, type) and is_record(value):
        return []
    return [name for name in inspect.signature(value).parameters if name != "self"]


def documented_parameters(value):
    """The names in the unindented lines of the `Parameters` section, before any colon."""
    text = inspect.getdoc(value) or ""
    section = re.search(r"^Parameters\n-+\n(.*?)(?=^[\w ]+\n-+$|\Z)", text, re.M | re.S)
    heads = re.findall(r"^[^\s:][^:\n]*", section[1] if section else "", re.M)
    return re.findall(r"\w+", " ".join(heads))


CALLABLES = public_callables()


@pytest.mark.parametrize("name", [name for name in CALLABLES if parameters_of(CALLABLES[name][1])])
def test_the_docstring_names_each_parameter(name):
    value = CALLABLES[name][1]
    assert set(parameters_of(value)) - set(documented_parameters(value)) == set()


@pytest.fixture(scope="module")
def model_file():
    """The "model.pte" that the ExecuTorch examples load. It negates a 2 x 3 float32 tensor."""
    torch, exir = need("torch"), need("executorch.exir")

    class Negate(torch.nn.Module):
        def forward(self, x):
            return -x

    return exir.to_edge(torch.export.export(Negate(), (torch.zeros(2, 3),))).to_executorch().buffer


@pytest.mark.parametrize("name", CALLABLES)
def test_the_docstring_has_an_example_that_runs(name, tmp_path, monkeypatch, request):
    module, value = CALLABLES[name]
    scope = {each: getattr(home, each) for home in (db, module) for each in home.__all__}
    scope |= {"numpy": numpy, "db": db}
    text = inspect.getdoc(value) or ""
    test = doctest.DocTestParser().get_doctest(text, scope, name, None, 0)
    is_method = getattr(module, name.rpartition(".")[2], None) is not value
    if not (is_method or (isinstance(value, type) and is_record(value))):
        assert "Examples\n--------\n" in text
        assert test.examples
    if module is not db.devices.cuda:
        assert "+SKIP" not in text
    for framework in set(re.findall(r"\b(?:jax|onnx|onnxruntime|torch)\b", text)):
        need(framework)
    if module is db.integrations.executorch:
        (tmp_path / "model.pte").write_bytes(request.getfixturevalue("model_file"))
    if name.startswith("db.conformance.plugin."):
        module.pytest_configure(request.config)
    monkeypatch.chdir(tmp_path)
    assert doctest.DocTestRunner().run(test).failed == 0


def test_the_examples_of_the_modules_run():
    need("torch")
    for module in db, db.abi:
        test = doctest.DocTestParser().get_doctest(module.__doc__, {}, module.__name__, None, 0)
        assert test.examples
        assert doctest.DocTestRunner().run(test).failed == 0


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
