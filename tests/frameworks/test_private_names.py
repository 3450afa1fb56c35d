"""A private name that a framework drops costs only the feature that needs it."""

import ast
import json
import os
import re
from pathlib import Path

import pytest

import dlpack_bridge as db
from tests.frameworks.without_names import tables
from tests.support import need, run_child

PACKAGE = Path(db.__file__).parent
# These spell the private names of a framework outside its table.
EXEMPT = (
    *("conformance/*", "_tools/*", "_tools/*/*"),  # they judge the frameworks, and are no library
    "integrations/_pte.py",  # it holds all of ExecuTorch's, and tests their loss itself
    "_model/errors.py",  # it names a module of PyTorch, only to skip its frames in a warning
)
# Those of the standard library, attrs and cffi, our extension, and the end of our modules' names.
NO_FRAMEWORKS = {
    "_caller",
    "_core",
    "_asdict",
    "_attrs_cached_hash",
    "_backend",
    "_config",
    "_current_process",
    "_exit",
    "_fields_",
    "_getframe",
    "_make",
    "_replace",
    "_thread",
}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("framework", sorted(tables()))
def test_each_name_is_lost_in_turn(framework):
    if framework == "xarray" and "DLPACK_BRIDGE_RELEASES" in os.environ:
        pytest.skip("only the pinned set has xarray")
    need(framework)
    printed = run_child(f"from tests.frameworks.without_names import report; report({framework!r})")
    outcomes = json.loads(printed.splitlines()[-1])
    assert len(outcomes) > 1
    wrong = [
        f"without {lost}, {use}: {outcome}"
        for lost, by_use in outcomes.items()
        for use, outcome in by_use.items()
        if outcome != "right"
        and (outcome != "names a release" or use.startswith("plain") or lost == "nothing")
    ]
    assert not wrong, "\n".join(wrong)


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "id", None) or getattr(node, "attr", None)


def spelled_in(node):
    """Attributes, keywords, imports and strings that could be names, but for those in a table."""
    match node:
        case ast.ClassDef(bases=[ast.Name("PrivateNames")]):
            return
        case ast.Attribute(attr=text) | ast.keyword(arg=str(text)) | ast.alias(name=text):
            yield text
        case ast.ImportFrom(module=str(text)):
            yield text
        case ast.Constant(str(text)) if re.fullmatch(r"[\w.:]+", text):
            yield text
    for child in ast.iter_child_nodes(node):
        yield from spelled_in(child)


def foreign_private_names(tree, ours):
    return {
        text
        for text in spelled_in(tree)
        for part in re.split("[.:]", text)
        if (re.match("_[A-Za-z]|__internal__|TFE_", part) and part not in ours)
        or text.startswith("tensorflow.python")
    }


def test_no_private_name_is_spelled_outside_its_table():
    paths = [*PACKAGE.rglob("*.py"), *PACKAGE.glob("*.pyi")]
    trees = {
        path.relative_to(PACKAGE): ast.parse(path.read_text())
        for path in paths
        if not any(map(path.match, (f"{PACKAGE.name}/{pattern}" for pattern in EXEMPT)))
    }
    ours = {name for path in paths for name in defined_in(ast.parse(path.read_text()))}
    ours |= {part.removesuffix(".py") for path in paths for part in path.parts} | NO_FRAMEWORKS
    sample = ast.parse("torch._C.f(_skip_checks=True); getattr(x, '_mgr'); x._on_host")
    assert foreign_private_names(sample, ours) == {"_C", "_skip_checks", "_mgr"}
    found = {str(path): foreign_private_names(tree, ours) for path, tree in trees.items()}
    assert {path: names for path, names in found.items() if names} == {}
