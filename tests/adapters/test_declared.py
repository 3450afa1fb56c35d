"""Guards and gradients that an adapter declares through the public API."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import aligned, need, run_child


class Var:
    """A tensor with a lazy scale, which `cells` does not show, and perhaps a tape."""

    __module__ = "varlib"

    def __init__(self, cells, scale=1, tape=None):
        self.cells, self.scale, self.tape = cells, scale, tape


class Exporter(Var):
    __module__ = "varlib"

    def __dlpack__(self, **keywords):
        return self.cells.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return 1, 0


def scaled(x):
    return type(x)(x.cells * x.scale, tape=x.tape)


def detached(x):
    return type(x)(x.cells, x.scale)


SCALE = db.Guard(lambda x: x.scale != 1, scaled)
TAPE = db.Gradient(lambda x: x.tape is not None, detached, cure="x.untaped()")
CELLS = aligned(np.arange(6, dtype="f").reshape(2, 3))


def register(kind, guards=(SCALE,), gradient=TAPE):
    methods = {
        "owns": lambda self, cls: issubclass(cls, Var),
        "guards": lambda self, cls: guards,
        "gradient": lambda self, cls: gradient,
        "wrap": lambda self, source: kind(np.asarray(source)),
    }
    if kind is Var:
        methods["unwrap"] = lambda self, x: x.cells
    facts = {"name": "varlib", "module": "numpy", "packages": ["varlib"], "layouts": "any"}
    db.register(type("VarAdapter", (db.Adapter,), {**facts, **methods}))


@pytest.fixture(params=[Var, Exporter], ids=["unwrapped", "exported"])
def kind(request):
    register(request.param)
    return request.param


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_guard_gives_the_true_values(kind, when):
    register(kind, [db.Guard(SCALE.test, scaled, when=when)])
    assert db.convert(kind(CELLS, 2), "numpy").tolist() == (2 * CELLS).tolist()
    assert db.convert(kind(CELLS), "numpy").ctypes.data == CELLS.ctypes.data


def test_a_remedy_that_copies_is_no_way_to_share_or_write(kind):
    register(kind, [db.Guard(SCALE.test, scaled, copies=True)])
    x = kind(CELLS, 2)
    assert db.explain(x, "numpy").action == "copy"
    assert db.convert(x, "numpy").tolist() == (2 * CELLS).tolist()
    for call in lambda: db.convert(x, "numpy", copy=False), lambda: db.copyto(x, CELLS):
        with pytest.raises(db.CopyRequiredError):
            call()


def test_a_guard_may_refuse_only_some_dtypes(kind):
    register(kind, [db.Guard(SCALE.test, "it is scaled", dtypes=["int8"])])
    db.from_dlpack(kind(CELLS, 2))
    with pytest.raises(db.BridgeError, match="it is scaled"):
        db.from_dlpack(kind(CELLS.astype("i1"), 2))


def test_a_guard_may_explain_a_failure(kind):
    register(kind, [db.Guard(SCALE.test, "it is scaled", when="failure")])
    db.from_dlpack(kind(CELLS, 2))
    with pytest.raises(db.BridgeError, match="it is scaled"):
        db.from_dlpack(kind(np.array(["text"]), 2))


def test_a_test_may_be_a_negated_property(kind):
    register(kind, [db.Guard(property(lambda x: x.scale == 1), scaled, negate=True)])
    assert db.convert(kind(CELLS, 2), "numpy").tolist() == (2 * CELLS).tolist()


def test_every_guard_up_to_the_limit_is_applied(kind):
    def guard(scale):
        return db.Guard(lambda x: x.scale == scale, lambda x: kind(x.cells + 1, scale - 1))

    register(kind, [guard(scale) for scale in range(1, 31)])
    assert db.convert(kind(CELLS, 30), "numpy").tolist() == (CELLS + 30).tolist()
    register(kind, [SCALE] * 31)
    with pytest.raises(ValueError, match="at most 30 guards"):
        db.from_dlpack(kind(CELLS))


def test_a_remedy_that_changes_nothing_is_stopped(kind):
    register(kind, [db.Guard(SCALE.test, lambda x: x)])
    with pytest.raises(db.BridgeError, match="remedy"):
        db.from_dlpack(kind(CELLS, 2))


def test_a_gradient_is_refused_with_its_cure(kind):
    x = kind(CELLS, 2, tape=[])
    for call in db.from_dlpack, db.to_dlpack, lambda x: db.convert_tree([x], "numpy"):
        with pytest.raises(db.BridgeError, match=r"x\.untaped\(\), or detach=True"):
            call(x)
    assert db.convert(x, "numpy", detach=True).tolist() == (2 * CELLS).tolist()


def test_a_gradient_is_left_behind_while_nothing_is_recorded(kind):
    register(kind, gradient=db.Gradient(TAPE.test, detached, is_recording=lambda: False))
    assert db.convert(kind(CELLS, tape=[]), "numpy").tolist() == CELLS.tolist()


def test_a_gradient_stays_in_its_own_framework(kind):
    x = kind(CELLS, tape=[])
    assert db.convert(x, "varlib") is x
    assert db.convert(x, x, dtype="float32", order="C") is x
    assert db.convert_tree({"x": x}, "varlib")["x"] is x
    assert db.convert(x, "varlib", detach=True).tape is None


@pytest.mark.parametrize("change", [{"copy": True}, {"dtype": "float64"}, {"order": "F"}])
def test_a_change_that_would_cut_a_gradient_needs_detach(kind, change):
    x = kind(CELLS, tape=[])
    with pytest.raises(db.BridgeError, match="gradient would be lost"):
        db.convert(x, "varlib", **change)
    with db.track_copies() as copies:
        result = db.convert(x, "varlib", detach=True, **change)
    assert (result.cells.tolist(), result.tape, len(copies)) == (CELLS.tolist(), None, 1)
    assert not np.shares_memory(result.cells, CELLS)


def test_accepts_and_wrap_cut_no_gradient(kind):
    x = kind(CELLS, tape=[])
    assert db.accepts(x=db.Spec("C"))(lambda x: x)(x) is x
    assert db.wrap(lambda x: x, "varlib")(x) is x
    for function in db.accepts(x=db.Spec("F"))(lambda x: x), db.wrap(np.negative, "numpy"):
        with pytest.raises(db.BridgeError, match="gradient would be lost"):
            function(x)


def test_a_wrapper_may_declare_the_gradient_of_what_it_wraps():
    x = Var(need("torch").ones(2, requires_grad=True))
    gradient = db.Gradient(lambda x: x.cells.requires_grad, lambda x: Var(x.cells.detach()))
    register(Var, gradient=gradient)
    assert db.accepts(x=db.Spec("C"))(lambda x: x)(x) is x


def test_an_undeclared_requires_grad_is_refused(kind):
    register(kind, gradient=None)
    x = kind(CELLS)
    x.requires_grad = True
    with pytest.raises(db.BridgeError, match="requires grad"):
        db.from_dlpack(x)
    assert db.convert(x, "numpy", detach=True).tolist() == CELLS.tolist()


@pytest.mark.parametrize(
    ("make", "error", "match"),
    [
        (lambda: db.Guard("is_lazy", scaled), TypeError, "test"),
        (lambda: db.Guard(bool, None), TypeError, "remedy"),
        (lambda: db.Guard(bool, scaled, when="never"), ValueError, "when"),
        (lambda: db.Guard(bool, scaled, dtypes=["real"]), ValueError, "dtype"),
        (lambda: db.Guard(bool, scaled, when="before", dtypes=["int8"]), ValueError, "dtypes"),
        (lambda: db.Gradient(None, detached), TypeError, "test"),
        (lambda: db.Gradient(bool, "detach"), TypeError, "detach"),
        (lambda: db.Gradient(bool, detached, is_recording=True), TypeError, "is_recording"),
    ],
)
def test_a_mistyped_declaration_fails_at_once(make, error, match):
    with pytest.raises(error, match=match):
        make()


@pytest.mark.parametrize("wrong", [{"guards": SCALE}, {"guards": [bool]}, {"gradient": SCALE}])
def test_a_method_that_returns_something_else_is_named(wrong):
    register(Var, **wrong)
    with pytest.raises(TypeError, match=f"varlib: {next(iter(wrong))}"):
        db.from_dlpack(Var(CELLS))


@pytest.mark.parametrize("name", ["numpy", "torch", "jax", "tensorflow", "mlx", "paddle", "warp"])
def test_a_subclass_changes_the_declarations_of_a_built_in_adapter(name):
    need(name)
    code = f"""
        import pytest
        from dlpack_bridge._adapters.registry import BUILT_IN

        class Stricter(type(BUILT_IN[{name!r}])):
            def guards(self, cls):
                return [*super().guards(cls), db.Guard(lambda x: x.shape[0] == 3, "three")]

            def gradient(self, cls):
                return db.Gradient(lambda x: x.shape[0] == 4, lambda x: x[:1], cure="fewer")

        two, three, four = (db.convert(np.ones(n, "f"), {name!r}) for n in (2, 3, 4))
        db.register(Stricter)
        db.from_dlpack(two)
        pytest.raises(db.BridgeError, db.from_dlpack, three).match("three")
        pytest.raises(db.BridgeError, db.from_dlpack, four).match("fewer")
    """
    run_child(code)
