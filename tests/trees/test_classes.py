"""The walker remembers each class, and notices what changes later. With NumPy alone."""

import collections
import dataclasses
import functools
import gc
import inspect
import pickle
import types
import weakref
from collections.abc import Mapping

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import python_calls_of, run_child
from tests.trees.samples import Box, Named, Pair, came_from, converted, tensor

pytestmark = pytest.mark.filterwarnings("error")


# What changes between calls


def test_a_class_that_becomes_a_dataclass():
    class Late:
        x: object

    given = Late()
    given.x = x = tensor()
    assert converted(given) is given
    dataclasses.dataclass(Late)
    assert came_from(converted(given).x, x)


def test_a_class_that_becomes_a_mapping():
    class Late:
        def __init__(self, data):
            self.data = data

        def items(self):
            return self.data.items()

    given = Late({"x": (x := tensor())})
    assert converted(given) is given
    Mapping.register(Late)
    assert came_from(converted(given).data["x"], x)


def test_a_base_that_gains_a_cached_property():
    class Base(Box):
        pass

    given = type("Derived", (Base,), {})(tensor())
    converted(given)
    Base.kind = functools.cached_property(lambda self: type(self.item))
    Base.kind.__set_name__(Base, "kind")
    assert given.kind is db.Tensor
    assert converted(given).kind is np.ndarray


def test_a_record_whose_class_gains_an_adapter():
    code = """
        import dataclasses

        @dataclasses.dataclass
        class Wrapper:
            __module__ = "wrappers"
            array: object

        class WrapperAdapter(db.Adapter):
            name, packages = "wrapper", ["wrappers"]

            def owns(self, cls):
                return cls is Wrapper

            def unwrap(self, x):
                return x.array

        given = [Wrapper(np.ones(2))]
        before = db.convert_tree(given, "numpy")[0]
        db.register(WrapperAdapter)
        print(type(before).__name__, type(db.convert_tree(given, "numpy")[0]).__name__)
    """
    assert run_child(code) == "Wrapper ndarray"


def test_one_instance_may_be_an_array_and_the_next_a_record():
    array = np.arange(2)
    interface = types.SimpleNamespace(__array_interface__=array.__array_interface__)
    plain = types.SimpleNamespace(x=array)
    result = converted([plain, interface, types.SimpleNamespace(x=array)])
    assert [*map(type, result)] == [type(plain), np.ndarray, type(plain)]


def test_arrays_of_numbers_and_of_text_may_alternate():
    given = [np.ones(2, dtype) for dtype in ["f4", "U1", "f4", "O", "i2", "M8[s]", "?"] * 2]
    stayed = [a is b for a, b in zip(converted(given, copy=True), given, strict=True)]
    assert stayed == [False, True, False, True, False, True, False] * 2


def test_a_tree_of_many_classes():
    classes = [dataclasses.make_dataclass("Record", [f"x{at}"]) for at in range(20)]
    x = tensor()
    result = converted([cls(cls(x)) for cls in classes * 2])
    for at, each in enumerate(result):
        name = f"x{at % 20}"
        assert came_from(getattr(getattr(each, name), name), x)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: dataclasses.make_dataclass("Passing", ["x"])(x),
        lambda x: dataclasses.make_dataclass("Passing", ["x"], slots=True)(x),
        lambda x: collections.namedtuple("Passing", "x")(x),
        lambda x: type("Passing", (dict,), {"__slots__": ("note",)})(x=x),
        lambda x: type("Passing", (), {})(),
    ],
)
def test_no_class_is_kept(make):
    given = make(tensor())
    converted([given], dtype="float32")
    reference = weakref.ref(type(given))
    del given
    gc.collect()
    assert reference() is None


# Instances that are not as their class suggests


def test_a_field_that_is_left_to_its_class():
    @dataclasses.dataclass
    class Defaulted:
        x: object
        shared: object = dataclasses.field(init=False, default=(1, 2))

    x = tensor()
    assert came_from(converted(Defaulted(x)).x, x)
    Defaulted.shared = x
    with pytest.raises(TypeError, match="Defaulted cannot be rebuilt"):
        converted(Defaulted(tensor()))


def test_a_field_that_is_a_method_follows_the_copy():
    class Calling(Box):
        def get(self):
            return self.item

    given = Calling(x := tensor())
    given.other = given.get
    assert came_from(converted(given).other(), x)


def test_a_record_that_is_also_a_set_keeps_its_members():
    given = dataclasses.make_dataclass("Tagged", ["x"], bases=(set,))(x := tensor())
    given.add("tag")
    result = converted(given)
    assert came_from(result.x, x)
    assert set(result) == {"tag"}


def test_a_user_dict_over_another_mapping():
    given = collections.UserDict()
    given.data = collections.OrderedDict(x=(x := tensor()))
    result = converted(given)
    assert type(result.data) is collections.OrderedDict
    assert came_from(result["x"], x)


def test_an_alias_among_many_attributes():
    given = Box(x := tensor())
    vars(given).update({f"note{at}": [at] for at in range(200)}, alias=x)
    result = converted(given)
    assert result.alias is result.item
    assert result.note199 is given.note199


# What changes during a call


@pytest.mark.parametrize("cls", ["list", "dict", "OrderedDict", "UserDict", "SimpleNamespace"])
@pytest.mark.parametrize("moment", ["walk", "conversion"])
def test_a_container_that_is_emptied_meanwhile(cls, moment):
    code = f"""
        from collections import OrderedDict, UserDict
        from types import SimpleNamespace

        def items(tree):
            return vars(tree) if type(tree) is SimpleNamespace else tree

        class InWalk(dict):
            def items(self):
                items(tree).clear()
                return ()

        class InConversion:
            def __dlpack__(self, **keywords):
                items(tree).clear()
                return np.ones(1).__dlpack__(**keywords)

        parts = [In{moment.title()}(), *([np.full(1, at)] for at in range(50))]
        tree = parts if {cls} is list else {cls}(**{{f"k{{at}}": x for at, x in enumerate(parts)}})
        del parts
        try:
            result = items(db.convert_tree(tree, "numpy"))
        except TypeError as error:
            print(error)
        else:
            values = [*(result if {cls} is list else result.values())]
            print([int(x[0][0]) for x in values[1:]] == [*range(50)])
    """
    refusal = "at obj: SimpleNamespace cannot be rebuilt with other tensors"
    assert run_child(code) == (refusal if cls == "SimpleNamespace" else "True")


def test_an_ordered_dict_that_was_changed_behind_its_back():
    given = collections.OrderedDict(a=tensor())
    dict.__setitem__(given, "b", tensor())
    with pytest.raises(RuntimeError, match="do not match"):
        converted(given)


def test_an_interrupt_passes_through():
    class Interrupting(Named):
        def __iter__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        converted([Box(Interrupting("n"))])
    assert not hasattr(caught.value, "__notes__")


def test_a_very_deep_tree_needs_no_stack():
    code = """
        import functools, sys, types
        sys.setrecursionlimit(200_000)
        wraps = [lambda x: [x], lambda x: (x,), lambda x: {0: x}]
        tree = functools.reduce(lambda x, at: wraps[at % 3](x), range(150_000), np.ones(1))
        result = db.convert_tree(tree, "numpy", copy=True)
        print(functools.reduce(lambda x, _: x[0], range(150_000), result))
    """
    assert run_child(code) == "[1.]"


# The call


def python_calls(tree):
    return python_calls_of(db.convert_tree, tree, "numpy")


def test_usual_collections_run_no_python():
    """In a child, as a torch.compile that fails leaves Dynamo watching the process for good."""
    run_child(f"from {__name__} import check_usual_collections; check_usual_collections()")


def check_usual_collections():
    state = collections.OrderedDict(w=np.ones(2), n=np.ones(1, "i1"))
    state._metadata = {"version": 1}
    given = [state, {"a": (np.ones(2), "text", None, 1)}, Pair(np.ones(2), np.array(["a"]))]
    assert python_calls([*given, collections.defaultdict(list, a=np.ones(2))]) == []


@pytest.mark.parametrize(
    "cls",
    [
        dataclasses.make_dataclass("Plain", ["x", "n"]),
        dataclasses.make_dataclass("Slotted", ["x", "n"], slots=True, frozen=True),
        types.SimpleNamespace,
        collections.UserDict,
    ],
)
def test_many_records_run_no_more_python_than_one(cls):
    given = [cls(x=np.ones(2), n=1) for _ in range(5)]
    assert python_calls(given) == python_calls(given[:1])


def test_it_passes_for_a_function():
    assert [*inspect.signature(db.convert_tree).parameters][:3] == ["obj", "to", "device"]
    assert inspect.isroutine(db.convert_tree)
    assert db.convert_tree.__doc__.startswith("`convert` every tensor")
    assert pickle.loads(pickle.dumps(db.convert_tree)) is db.convert_tree
    assert weakref.ref(db.convert_tree)() is db.convert_tree


def test_keywords_may_come_from_any_text():
    keywords = {"".join("to"): "numpy", "".join("dtype"): "float32"}
    assert db.convert_tree([np.ones(2)], **keywords)[0].dtype == "float32"


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        (([],), {}, "missing 1 required positional argument: 'to'"),
        (([], "numpy", None), {}, "takes 2 positional arguments but 3"),
        (([], "numpy"), {"to": "numpy"}, "got multiple values for argument 'to'"),
        (([], "numpy"), {"cpoy": True}, "got an unexpected keyword argument 'cpoy'"),
    ],
)
def test_wrong_arguments_are_named(args, keywords, message):
    with pytest.raises(TypeError, match=rf"^convert_tree\(\) {message}"):
        db.convert_tree(*args, **keywords)


def test_a_mapping_of_casts_that_changes_between_calls():
    casts, given = {"float64": "float32"}, [np.ones(2), np.arange(2)]
    assert [x.dtype for x in converted(given, dtype=casts)] == ["float32", "int64"]
    casts.update(float64="float16", int64="int8")
    assert [x.dtype for x in converted(given, dtype=casts)] == ["float16", "int8"]
