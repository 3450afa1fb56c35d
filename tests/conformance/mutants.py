"""Libraries that each differ from the toy by one small change, all of which `check` must catch.

    python -m tests.conformance.mutants [--seed N] [--count N]

`tests.conformance.mutants:mutant_SEED_NUMBER` names one of them for `dlpack-bridge check`.
"""

import argparse
import functools
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from random import Random

from dlpack_bridge.conformance import check, rules
from tests.conformance import toy

COUNT = 200
WAYS = ["import", "export"]


class Mutant(toy.Sound):
    def __init__(self, name, way=None, change=None, guard=lambda fields: True, step=None):
        self.name, self.way, self.change, self.guard, self.step = name, way, change, guard, step

    def edit(self, way, fields):
        if way == self.way and self.guard(fields):
            vars(fields).update(self.change(fields))

    def omits(self, step):
        return step == self.step


# A change gives the new values of some fields. Those of FIELDS show only in some tensors.

FIELDS = {
    "row-major strides": lambda f: {"strides": toy.row_major(f.shape)},
    "column-major strides": lambda f: {"strides": toy.row_major(f.shape[::-1])[::-1]},
    "strides without their signs": lambda f: {"strides": [abs(s) for s in f.strides]},
    "1 for a stride of 0": lambda f: {"strides": [s or 1 for s in f.strides]},
    "strides in bytes": lambda f: {"strides": [s * f.size for s in f.strides]},
    "1 for the last stride": lambda f: {"strides": [*f.strides[:-1], 1][: len(f.shape)]},
    "sorted strides": lambda f: {"strides": sorted(f.strides, reverse=True)},
    "1 for an extent of 0": lambda f: {"shape": [n or 1 for n in f.shape]},
    "no axis of length 1": lambda f: axes(f, [a for a, n in enumerate(f.shape) if n != 1]),
    "the last two axes swapped": lambda f: axes(f, [*every(f)[:-2], *every(f)[-2:][::-1]]),
    "one axis for none": lambda f: {"shape": f.shape or [1], "strides": f.strides or [1]},
    "unsigned for signed": lambda f: {"code": f.code or 1},
    "signed for unsigned": lambda f: {"code": 0 if f.code == 1 else f.code},
    "uint8 for bool": lambda f: {"code": 1 if f.code == 6 else f.code},
    "float64 for complex64": lambda f: {"code": 2} if (f.code, f.bits) == (5, 64) else {},
    "32 bits for 64": lambda f: {"bits": 32} if f.bits == 64 and f.code < 3 else {},
    "32 bits of the address": lambda f: {"data": f.data % 2**32},
}
ONE_WAY = {
    ("import", "no byte_offset"): lambda f: {"offset": 0},
    ("import", "byte_offset in elements"): lambda f: {"offset": f.offset * f.size},
    ("import", "one lane"): lambda f: {"lanes": 1},
    ("import", "8 bits of the lanes"): lambda f: {"lanes": f.lanes % 256},
    ("import", "float16 for bfloat16"): lambda f: {"code": 2 if f.code == 4 else f.code},
    ("import", "uint8 for float8_e5m2"): lambda f: {"code": 1 if f.code == 12 else f.code},
    ("import", "int8 for int4"): lambda f: {"bits": max(f.bits, 8)},
    ("import", "the address rounded down"): lambda f: {"data": (f.data + f.offset) & -16,
                                                       "offset": 0},
    ("import", "column-major for NULL strides"): lambda f: (
        {} if f.had_strides else FIELDS["column-major strides"](f)),
    ("export", "another device"): lambda f: {"device": 3},
    ("export", "IS_COPIED on everything"): lambda f: {"flags": f.flags | 2},
    ("export", "no lanes"): lambda f: {"lanes": 0},
}  # fmt: skip


def every(fields):
    return list(range(len(fields.shape)))


def axes(fields, order):
    return {name: [getattr(fields, name)[axis] for axis in order] for name in ("shape", "strides")}


def raising(kind):
    def change(fields):
        raise kind("a slip")

    return change


def crash(fields):
    os.abort()


def shorter(fields):
    return {"shape": [max(n - 1, 0) for n in fields.shape] or [1], "strides": fields.strides or [1]}


# These show in nearly any tensor, so a guard decides how hard they are to find.
SLIPS = {
    "starts one element late": lambda f: {"data": f.data + f.size},
    "reverses the axes": lambda f: axes(f, every(f)[::-1]) if len(f.shape) > 1 else shorter(f),
    "loses the last index": shorter,
    "crashes": crash,
    **{f"raises {kind.__name__}": raising(kind)
       for kind in (NameError, AttributeError, ImportError, RecursionError, SystemError)},
}  # fmt: skip


def cut(number, bits, signed):
    return (number + signed * 2 ** (bits - 1)) % 2**bits - signed * 2 ** (bits - 1)


def cut_count(fields, narrow):
    rest = fields.count // max(fields.shape[0], 1) if fields.shape else 0
    return {"shape": [narrow(fields.count) // rest, *fields.shape[1:]]} if rest else {}


WIDTHS = {
    "extents": lambda f, narrow: {"shape": [narrow(n) for n in f.shape]},
    "the element count": cut_count,
    "strides": lambda f, narrow: {"strides": [narrow(s) for s in f.strides]},
    "byte strides": lambda f, narrow: {
        "strides": [narrow(s * f.size) // f.size for s in f.strides]
    },
    "byte_offset": lambda f, narrow: {"offset": narrow(f.offset)},
}
STEPS = [
    "refusing a used capsule",
    "renaming the capsule",
    "the test of the major version",
    "holding the tensor for its import",
    "the copy of an import",
    "the deleter of an import",
    "the deleter after a refusal",
    "the deleter if manager_ctx is NULL",
    "the test for a NULL deleter",
    "forgetting a tensor once it is deleted",
    "holding the array for its export",
    "freeing an export",
    "reading max_version",
    "reading dl_device",
    "the copy of an export",
    "the flag of a copy",
]


def of_dtype(random):
    dtype = random.choice([*toy.DTYPES.values()])
    return f"for {dtype}", lambda f: f.dtype is not None and f.dtype == dtype


def guard(random, way):
    rank, limit = random.randint(3, 64), 2 ** random.choice([7, 8, 12, 15, 16, 20, 24, 31, 32])

    def steps(fields):
        return [s for n, s in zip(fields.shape, fields.strides, strict=True) if n > 1]

    guards = [
        (f"from rank {rank} up", lambda f: len(f.shape) >= rank),
        (f"at rank {rank}", lambda f: len(f.shape) == rank),
        (f"for an extent over {limit}", lambda f: max(f.shape, default=0) > limit),
        (f"for over {limit} elements", lambda f: f.count > limit),
        (f"for a stride over {limit}", lambda f: max(steps(f), default=0) > limit),
        (f"for a stride below -{limit}", lambda f: min(steps(f), default=0) < -limit),
        ("for a strided tensor", lambda f: f.count > 1 and f.strides != toy.row_major(f.shape)),
        ("for a broadcast", lambda f: f.count and 0 in steps(f)),
        ("for a read-only tensor", lambda f: f.flags & 1),
        ("for the legacy struct", lambda f: f.legacy),
        of_dtype(random),
    ]
    if way == "import":
        guards.append((f"for an offset over {limit}", lambda f: f.offset > limit))
    return random.choice(guards)


def wrong_field(random):
    choices = {(way, name): change for way in WAYS for name, change in FIELDS.items()} | ONE_WAY
    way, name = random.choice([*choices])
    return Mutant(f"its {way} has {name}", way, choices[way, name])


def wrong_width(random):
    name, bits, signed = random.choice([*WIDTHS]), random.choice([8, 16, 32]), random.random() < 0.5
    way = "import" if name == "byte_offset" else random.choice(WAYS)
    when, applies = of_dtype(random) if random.random() < 0.5 else ("", lambda f: True)
    narrow = functools.partial(cut, bits=bits, signed=signed)
    text = f"its {way} keeps {name} in {'int' if signed else 'uint'}{bits} {when}".rstrip()
    return Mutant(text, way, lambda fields: WIDTHS[name](fields, narrow), applies)


def wrong_past_a_threshold(random):
    way, name = random.choice(WAYS), random.choice([*SLIPS, *[*SLIPS][:3]])
    when, applies = guard(random, way)
    return Mutant(f"its {way} {name} {when}", way, SLIPS[name], applies)


def missing_step(random):
    step = random.choice(STEPS)
    return Mutant(f"it leaves out {step}", step=step)


def mutants(seed, count=COUNT):
    """All different. The four kinds take turns, for as long as each has new ones."""
    random, found = Random(seed), {}
    while len(found) < count:
        for make in wrong_field, wrong_width, wrong_past_a_threshold, missing_step:
            mutant = make(random)
            found.setdefault(mutant.name, mutant)
    return [*found.values()][:count]


def __getattr__(name):
    if not name.startswith("mutant_"):
        raise AttributeError(name)
    seed, number = map(int, name.split("_")[1:])
    mutant = mutants(seed, number + 1)[number]
    return toy.library(mutant, mutant.name, oracle_copies=number % 3 == 0)


class Caught(Exception):
    pass


def first_broken_rule(target, **options):
    """The result of the first must-rule that is broken, or None. The run stops there."""

    def stop_if_broken(result):
        if result.fails():
            raise Caught(result)

    only = [rule.id for rule in rules() if rule.level == "must"]
    try:
        check(target, only=only, progress=stop_if_broken, **options)
    except Caught as caught:
        return caught.args[0]
    return None


def target(seed, number):
    return f"tests.conformance.mutants:mutant_{seed}_{number}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=COUNT)
    arguments = parser.parse_args()
    seed, count = arguments.seed, arguments.count
    for sound in "SOUND", "SOUND_WITH_A_COPYING_ORACLE":
        if broken := first_broken_rule(f"tests.conformance.toy:{sound}"):
            sys.exit(f"the sound library is blamed:\n{broken}")
    missed = 0
    with ProcessPoolExecutor() as pool:
        results = pool.map(first_broken_rule, [target(seed, number) for number in range(count)])
        for number, (mutant, result) in enumerate(zip(mutants(seed, count), results, strict=True)):
            missed += not result
            print(
                f"{number:>4} {result.rule.id if result else 'MISSED':<28}{mutant.name}", flush=True
            )
    print(f"{count - missed} of {count} faulty libraries were caught, and the sound one passes")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
