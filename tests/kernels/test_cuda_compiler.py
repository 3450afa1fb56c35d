"""Memory stays on its own side: what compiles, and what does not and why.

nvcc takes seconds to start on the headers, so all the lines that one stage of it refuses are
compiled together, after a source that compiles without them.
"""

import re

import pytest

from tests.kernels import building
from tests.kernels.conftest import SOURCES
from tests.kernels.test_manual import blocks_of

ALLOWED = SOURCES / "cuda_uses.cu"

CUDA_ON_THE_HOST = "the host cannot index CUDA memory"
NOT_A_PARAMETER = "a kernel takes neither a dlb::tensor nor a view of host memory"
TENSOR_ON_THE_DEVICE = "dlb_device_code_needs_a_view_and_not_the_tensor_"
HOST_VIEW_ON_THE_DEVICE = "dlb_device_code_cannot_use_a_view_of_host_memory_"

INDEXED_TENSORS = (
    "void f(tensor<T, cuda> x) { x(0) = {}; }",
    "T f(tensor<const T, ndim<2>, cuda> x) { return x(0, 0); }",
)
INDEXED_VIEWS = (
    "void f(tensor<T, cuda> x) { x.view()(0) = {}; }",
    "T f(view<const T, ndim<2>, cuda> x) { return x(0, 0); }",
    "template <class V> T g(V x) { return x(0); } T f(view<T, cuda> x) { return g(x); }",
)
INDEXED_BY_A_HELPER = "T f(view<T, cuda> x) { return first(x); }"
PARAMETERS = (
    "__global__ void k(tensor<T, cuda>) {}",
    "__global__ void k(tensor<T, cuda, ndim<2>>) {}",
    "__global__ void k(tensor<T, any_device>) {}",
    "__global__ void k(tensor<T>) {}",
    "__global__ void k(const tensor<T, cuda> &) {}",
    "__global__ void k(view<T>) {}",
    "__global__ void k(const view<const T, ndim<2>>) {}",
    "template <class X> __global__ void k(X) {} void f(tensor<T, cuda> x) { k<<<1, 1>>>(x); }",
    "template <class X> __global__ void k(X) {} void f(tensor<T> x) { k<<<1, 1>>>(x.view()); }",
)
# These get past the check of parameters, inside a closure or a struct or behind a pointer.
USES_ON_THE_DEVICE = {
    "void f(view<T> x) { each<<<1, 1>>>([=] __device__(int) { x(0) = {}; }); }": (
        HOST_VIEW_ON_THE_DEVICE
    ),
    "struct S { view<T, ndim<1>> x; }; __global__ void k(S s, T *out) { *out = first(s.x); }": (
        HOST_VIEW_ON_THE_DEVICE
    ),
    "__global__ void k(view<T> *x) { *x->data() = {}; }": HOST_VIEW_ON_THE_DEVICE,
    "__global__ void k(view<T> *x, int *out) { *out = x->ndim(); }": HOST_VIEW_ON_THE_DEVICE,
    "__global__ void k(view<T> *x, long *out) { *out = x->stride(0); }": HOST_VIEW_ON_THE_DEVICE,
    "void f(tensor<T, cuda> x, long *out) { each<<<1, 1>>>([=] __device__(int) {"
    " *out = x.shape(0); }); }": TENSOR_ON_THE_DEVICE,
    "void f(tensor<T, cuda> x, long *out) { each<<<1, 1>>>([=] __host__ __device__(int) {"
    " *out = x.size(); }); }": TENSOR_ON_THE_DEVICE,
    "__global__ void k(tensor<T, cuda> *x) { x->view()(0) = {}; }": TENSOR_ON_THE_DEVICE,
    "__global__ void k(tensor<T, any_device> *x) { (*x)(0) = {}; }": TENSOR_ON_THE_DEVICE,
}


def source_with(lines, folder):
    """In each line, T is `marker<N>`, where N is its place among the lines."""
    names = "using namespace dlb; using dlb::cuda;"
    appended = [
        f"namespace line_{number} {{ {names} using T = marker<{number}>; {line} }}\n"
        for number, line in enumerate(lines)
    ]
    source = folder / "uses.cu"
    source.write_text(ALLOWED.read_text() + "".join(appended))
    return source


def by_nvcc(source, *flags):
    output = source.with_suffix(".ptx" if "--ptx" in flags else ".o")
    return building.attempt(
        *building.compiler_for("a.cu"), "--extended-lambda", *flags, source, "-o", output
    )


def by_host_compiler(source):
    flags = [*building.WARNINGS, "-pedantic", "-fsyntax-only", "-xc++"]
    return building.attempt(*building.compiler_for("a.cpp"), *flags, source)


def assert_each_is_refused(lines, done, reason):
    errors = re.findall(r"\berror: (.*)", done.stderr)
    assert done.returncode != 0
    assert [reason in error for error in errors] == [True] * len(lines), done.stderr
    for number, line in enumerate(lines):
        # gcc spells the alias out and nvcc does not. A ";" would be the echo of the source.
        assert re.search(rf"marker<{number}>(?!;)|line_{number}::T", done.stderr), line


def test_what_a_host_compiler_allows(tmp_path):
    done = by_host_compiler(source_with([], tmp_path))
    assert done.returncode == 0, done.stderr


def test_what_nvcc_allows_and_the_manuals_kernel(tmp_path):
    source = source_with([], tmp_path)
    (in_the_manual,) = blocks_of("docs/kernels.md", "cuda")
    source.write_text(source.read_text() + in_the_manual)
    done = by_nvcc(source, "-c", "-DWITH_CUDA_TYPES", *building.NVCC_WARNINGS)
    assert done.returncode == 0, done.stderr


def test_a_host_compiler_refuses_to_index_cuda_memory(tmp_path):
    lines = [*INDEXED_TENSORS, *INDEXED_VIEWS]
    assert_each_is_refused(lines, by_host_compiler(source_with(lines, tmp_path)), CUDA_ON_THE_HOST)


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        pytest.param(INDEXED_TENSORS, CUDA_ON_THE_HOST, id="indexing a cuda tensor"),
        pytest.param(
            [*INDEXED_VIEWS, INDEXED_BY_A_HELPER],
            CUDA_ON_THE_HOST,
            id="indexing its view on the host",
        ),
        pytest.param(PARAMETERS, NOT_A_PARAMETER, id="parameters that must stay on the host"),
    ],
)
def test_nvcc_refuses(lines, reason, tmp_path):
    assert_each_is_refused(lines, by_nvcc(source_with(lines, tmp_path), "-c"), reason)


def test_nvcc_refuses_device_code_that_would_read_host_memory(tmp_path):
    # The assembler stops at the first undefined function, so the rest are read from its input.
    source = source_with(USES_ON_THE_DEVICE, tmp_path)
    done = by_nvcc(source, "--ptx")
    assert done.returncode == 0, done.stderr
    assembly = source.with_suffix(".ptx")
    called = {}
    for kernel in assembly.read_text().split(".entry ")[1:]:
        if number := re.match(r"\w*line_(\d)", kernel):
            called[int(number[1])] = set(re.findall(r"dlb_device_code\w+", kernel))
    assert called == {at: {name} for at, name in enumerate(USES_ON_THE_DEVICE.values())}
    done = by_nvcc(assembly, "--cubin")
    assert done.returncode != 0
    assert "Unresolved extern function 'dlb_device_code_" in done.stderr
