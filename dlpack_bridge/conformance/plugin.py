"""A pytest plugin that makes one test of each conformance rule.

    pytest_plugins = ["dlpack_bridge.conformance.plugin"]  # in the top conftest.py

The mark takes `level` and the keywords of `check`, except `progress`. `known_failures` is relative
to the test file. A broken rule that is known, or laxer than `level`, is an expected failure.
"""

from collections.abc import Callable, Iterator
from typing import Any

import pytest

from dlpack_bridge._text import printable
from dlpack_bridge.conformance._rule import LEVELS
from dlpack_bridge.conformance._runner import Runner, select

__all__ = ["dlpack_rule"]


def pytest_configure(config: pytest.Config) -> None:
    """Register the mark."""
    config.addinivalue_line("markers", "dlpack(target, **options): the library for dlpack_rule")


def _mark(node: Any) -> Any:
    mark = node.get_closest_marker("dlpack")
    if mark is None or len(mark.args) != 1 or mark.kwargs.get("level", "must") not in LEVELS:
        usage = f"@pytest.mark.dlpack(TARGET), with level one of {LEVELS} if given"
        pytest.fail(f"{node.name} uses dlpack_rule, so it needs {usage}", pytrace=False)
    return mark


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Repeat a test that uses `dlpack_rule` for each rule."""
    if "dlpack_rule" in metafunc.fixturenames:
        mark = _mark(metafunc.definition)
        chosen = select(mark.kwargs.get("only", "*"), mark.args[0])
        metafunc.parametrize("dlpack_rule", chosen, indirect=True, ids=lambda rule: rule.id)


@pytest.fixture(scope="module")
def _dlpack_runners() -> Iterator[dict[str, Runner]]:
    runners: dict[str, Runner] = {}
    yield runners
    for runner in runners.values():
        runner.close()


@pytest.fixture
def dlpack_rule(
    request: pytest.FixtureRequest, _dlpack_runners: dict[str, Runner]
) -> Callable[[], None]:
    """A function that checks this test's rule in a child process, and fails or skips the test.

    Examples
    --------
    >>> import pytest
    >>> @pytest.mark.dlpack("numpy", only="consumer.*")
    ... def test_dlpack(dlpack_rule):
    ...     dlpack_rule()
    """
    mark = _mark(request.node)
    options = {name: value for name, value in mark.kwargs.items() if name not in ("level", "only")}
    if options.get("known_failures"):
        options["known_failures"] = request.path.parent / options["known_failures"]
    if (key := repr((mark.args, options))) not in _dlpack_runners:
        _dlpack_runners[key] = Runner(mark.args[0], **options)

    def check() -> None:
        result = _dlpack_runners[key].run(request.param)
        if result.fails(mark.kwargs.get("level", "must")):
            pytest.fail(str(result), pytrace=False)
        if result.broken:
            pytest.xfail(printable(result.messages[0]))
        if result.status == "skip":
            pytest.skip(printable(result.messages[0]))

    return check
