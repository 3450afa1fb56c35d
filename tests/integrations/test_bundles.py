import json
from pathlib import Path

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.integrations.executorch import load
from tests.support import need

torch = need("torch")
need("executorch.runtime")

from tests.integrations.programs import IMAGE, NET, mixed  # noqa: E402

KEPT = Path(__file__).parent / "kept" / "cases-v1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cases.safetensors"


@pytest.fixture(scope="module")
def assorted(exported):
    return load(exported("assorted"))


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def gapped(x):
    return x.repeat_interleave(2, -1)[..., ::2]


def image_cases():
    x = random(*IMAGE)
    last = x.contiguous(memory_format=torch.channels_last)
    offset = random(5, *IMAGE[1:])[3:]
    reversed_ = x.numpy()[..., ::-1]
    return [
        (x, NET(x)),
        ((last,), [NET(last)]),
        (offset, torch.cat([NET(x), NET(offset)])[2:]),
        (gapped(x), gapped(NET(x))),
        (x[:1].expand(IMAGE), NET(x[:1]).expand(2, -1, -1, -1)),
        (reversed_, np.asfortranarray(NET(x.flip(-1)).detach())),
    ]


@pytest.mark.parametrize("backend", ["portable", "xnnpack"])
@pytest.mark.parametrize("order", ["contiguous", "channels_last"])
def test_cases_in_any_layout_verify(exported, path, backend, order):
    program = load(exported(f"{backend}-{order}"), copy=False)
    program.save_cases(path, image_cases())
    program.verify(path)
    stored = db.load(path)
    assert len(stored) == 12
    strides = {tensor.strides for tensor in stored.values()}
    last = {(360, 1, 30, 3), (320, 1, 32, 4)}
    assert strides == (last if order == "channels_last" else {(360, 120, 10, 1), (320, 80, 8, 1)})
    # The same model, exported for the other order.
    other = "contiguous" if order == "channels_last" else "channels_last"
    load(exported(f"{backend}-{other}"), copy=False).verify(path)


def test_an_eager_output_that_is_a_permutation(assorted, path):
    x = random(2, 3, 4)
    assert assorted.forward(x)[0].layout.is_contiguous
    assorted.save_cases(path, [(x, x.permute(2, 0, 1))])
    assorted.verify(path)
    assorted.save_cases(path, [(x, x.reshape(4, 2, 3))])
    with pytest.raises(AssertionError, match="case 0, output 0"):
        assorted.verify(path)


def test_one_wrong_value_is_caught(exported, path):
    program, cases = load(exported("xnnpack-channels_last")), image_cases()
    cases[3][1].detach()[1, 2, 3, 4] += 1e-3
    program.save_cases(path, cases)
    message = r"(?s)fails 1 of the 6 case.*case 3, output 0: 1 of 640.*\(1, 2, 3, 4\)"
    with pytest.raises(AssertionError, match=message):
        program.verify(path)
    program.verify(path, atol=2e-3)


def test_nan_matches_only_on_request(assorted, path):
    x = torch.full((2, 3, 4), torch.nan)
    assorted.save_cases(path, [(x, x.permute(2, 0, 1))])
    assorted.verify(path, equal_nan=True)
    with pytest.raises(AssertionError, match="NaN"):
        assorted.verify(path)


def test_dynamic_shapes_from_a_generator_that_reuses_its_buffer(assorted, path):
    def cases():
        buffer = torch.zeros(4, 3, 8, 5).contiguous(memory_format=torch.channels_last)
        for n in (1, 4, 2):
            yield buffer[:n].fill_(n), torch.full((n, 3, 8, 5), 2.0 * n)

    assorted.save_cases(path, cases(), method="dynamic")
    assorted.verify(path)


def test_small_cases_for_a_delegate_are_saved_but_run_only_within_known_bounds(exported, path):
    program, x = load(exported("xnnpack-dynamic")), random(1, 3, 4, 10)
    program.save_cases(path, [(x, NET(x))])
    with pytest.raises(db.LayoutError, match=r"case 0 of .*input 0.*min_shapes="):
        program.verify(path)
    program.method("forward", min_shapes=[(1, 3, 4, 10)])
    program.verify(path)


def mixed_cases():
    arguments = [(torch.arange(6.0).reshape(3, 2).T + n, 3, 1.5, True, None) for n in range(2)]
    return [(inputs, mixed(*inputs)) for inputs in arguments]


def test_numbers_are_compared_too(assorted, path):
    ((inputs, (scaled, _, nothing, total)), _) = mixed_cases()
    assorted.save_cases(path, [(inputs, (scaled, 4, nothing, total))], method="mixed")
    with pytest.raises(AssertionError, match=r"(?s)case 0, output 1.*actual 3, expected 4"):
        assorted.verify(path)


def test_version_1_is_still_read_and_written(assorted, path):
    assorted.verify(KEPT)
    assorted.save_cases(path, mixed_cases(), method="mixed")
    for file in (KEPT, path):
        with need("safetensors").safe_open(file, "numpy") as ordinary:
            assert json.loads(ordinary.metadata()["executorch_cases"]) == {
                "version": 1,
                "method": "mixed",
                "cases": 2,
                "inputs": ["tensor", "number", "number", "number", "none"],
                "outputs": ["tensor", "number", "none", "tensor"],
            }
            assert ordinary.get_tensor("1.inputs.0").tolist() == [[1, 3, 5], [2, 4, 6]]
            assert ordinary.get_tensor("1.inputs.2").tolist() == 1.5
            assert ordinary.get_tensor("1.outputs.3").tolist() == 21


X, Y = np.zeros((2, 3, 4), np.float32), np.zeros((4, 2, 3), np.float32)


@pytest.mark.parametrize(
    ("cases", "error", "message"),
    [
        ([], ValueError, "at least one case"),
        ((X, Y), TypeError, "case 0 must be a pair"),
        ([(X, Y), ((X, X), Y)], TypeError, "case 1 inputs: found 2, needed 1"),
        ([(X, ())], TypeError, "case 0 expected outputs: found 0, needed 1"),
        ([(X, X)], db.LayoutError, r"case 0 expected output 0.*\(2, 3, 4\).*\(4, 2, 3\)"),
        ([(X.astype("d"), Y)], db.DTypeError, "case 0 input 0.*float64"),
    ],
)
def test_bad_cases_leave_the_old_file_whole(assorted, path, cases, error, message):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        assorted.save_cases(path, cases)
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"version": 2}, db.InvalidTensorError, "found version 2, needed 1"),
        ({"cases": 0}, db.InvalidTensorError, "'cases' cannot be 0"),
        ({"cases": 1}, db.InvalidTensorError, "'1.inputs.0' belongs to no case"),
        ({"cases": 10**18}, db.InvalidTensorError, "'2.inputs.0' is missing"),
        ({"method": None}, db.InvalidTensorError, "'method' cannot be None"),
        ({"inputs": [["tensor"]]}, db.InvalidTensorError, "'inputs' cannot be"),
        ({"inputs": ["number"]}, db.InvalidTensorError, r"'0.inputs.0'.*shape \(\)"),
        ({"outputs": []}, db.InvalidTensorError, "no expected value"),
        ("{", db.InvalidTensorError, "is not a test bundle"),
        ("[]", db.InvalidTensorError, "needed a JSON object"),
        (None, db.InvalidTensorError, "write it with save_cases"),
        ({"method": "absent"}, ValueError, "no method 'absent'"),
        ({"method": "pick"}, TypeError, r"case 0 of .*pick\(\) inputs: found 5, needed 2"),
        (
            {"outputs": ["tensor", "number", "none", "tensor", "none"]},
            AssertionError,
            r"found 4 output\(s\), expected 5",
        ),
    ],
)
def test_bad_bundles(assorted, path, change, error, message):
    if isinstance(change, dict):
        change = json.dumps(json.loads(db.load_metadata(KEPT)["executorch_cases"]) | change)
    db.save(path, db.load(KEPT), metadata=change and {"executorch_cases": change})
    with pytest.raises(error, match=message):
        assorted.verify(path)


def test_a_truncated_or_missing_bundle(assorted, path):
    with pytest.raises(FileNotFoundError):
        assorted.verify(path)
    path.write_bytes(KEPT.read_bytes()[:-1])
    with pytest.raises(db.InvalidTensorError, match=path.name):
        assorted.verify(path)
