"""Our DLPack declarations against the official header, and beside it in one translation unit."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

import dlpack_bridge as db
from tests.support import missing

OURS, OFFICIAL = "<dlpack_bridge/dlpack_bridge.h>", "<dlpack/dlpack.h>"
COMPILERS = {"c": ["cc", "-std=c11", "-xc"], "c++": ["c++", "-std=c++11", "-xc++"]}


@pytest.fixture(scope="module")
def official():
    spec = importlib.util.find_spec("tvm_ffi") or missing("apache-tvm-ffi, for its dlpack.h")
    return Path(spec.origin).parent / "include"


def run_c(folder, official, language, headers, body):
    includes = "".join(f"#include {header}\n" for header in (*headers, "<stdio.h>"))
    flags = [
        "-Wall",
        "-Wextra",
        "-pedantic",
        "-Werror",
        "-I",
        db.get_include(),
        "-isystem",
        official,
    ]
    subprocess.run(
        [*COMPILERS[language], *flags, "-", "-o", folder / "probe"],
        input=f"{includes}int main(void) {{\n{body}\nreturn 0;\n}}\n",
        text=True,
        check=True,
    )
    return subprocess.check_output([folder / "probe"], text=True)


def facts_in(header):
    """An expression for each size, offset and value that the header declares."""
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.DOTALL)
    facts = re.findall(r"\b(kDL\w+)\s*=", text)
    facts += re.findall(r"#define (DLPACK_(?:FLAG|MAJOR|MINOR)\w+)", text)
    facts += ["sizeof(DLDeviceType)", "sizeof(DLDataTypeCode)"]
    for members, name in re.findall(r"typedef struct\s*\w*\s*\{(.*?)\}\s*(\w+);", text, re.DOTALL):
        facts.append(f"sizeof({name})")
        for member in members.split(";")[:-1]:
            field = (re.search(r"\(\*(\w+)\)", member) or re.search(r"(\w+)\s*$", member))[1]
            facts += [f"offsetof({name}, {field})", f"sizeof((({name} *)0)->{field})"]
    return facts


@pytest.mark.parametrize("language", COMPILERS)
def test_every_size_offset_and_value_is_the_official_one(tmp_path, official, language):
    facts = facts_in((official / "dlpack/dlpack.h").read_text())
    assert {"kDLAscend", "offsetof(DLPackExchangeAPI, current_work_stream)"} <= set(facts)
    body = "\n".join(f'printf("{fact} %lld\\n", (long long)({fact}));' for fact in facts)
    ours, theirs = (run_c(tmp_path, official, language, [h], body) for h in (OURS, OFFICIAL))
    assert ours.splitlines() == theirs.splitlines()


@pytest.mark.parametrize("language", COMPILERS)
@pytest.mark.parametrize("headers", [(OURS, OFFICIAL), (OFFICIAL, OURS)])
def test_a_kernel_can_use_both_headers(tmp_path, official, language, headers):
    body = r"""
        int64_t shape[] = {2, 3}, strides[] = {1, 2}, scratch[DLB_MAX_NDIM];
        float data[6] = {0};
        DLTensor tensor = {data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, 0};
        dlb_layout layout = dlb_layout_of(&tensor, scratch);
        dlb_contract contract;
        dlb_error error;
        memset(&contract, 0, sizeof contract);
        printf("%d %d\n", dlb_is_dense(layout), dlb_is_non_overlapping(layout));
        contract.order = DLB_ORDER_C;
        if (dlb_check(&tensor, 0, &contract, &error) == DLB_WRONG_LAYOUT) puts(error.message);
        tensor.strides = NULL;
        if (dlb_check(&tensor, 0, &contract, NULL) == DLB_OK) puts("NULL strides are row-major");
        tensor.ndim = -1;
        if (dlb_check(&tensor, 0, &contract, &error) == DLB_INVALID_TENSOR) puts(error.message);
    """
    assert run_c(tmp_path, official, language, headers, body).splitlines() == [
        "1 1",
        "found shape (2, 3) with strides (1, 2), needed (3, 1)",
        "NULL strides are row-major",
        "ndim is -1; it must be 0 to 64",
    ]


@pytest.mark.parametrize("language", COMPILERS)
def test_a_kernel_has_every_term_of_a_contract(tmp_path, official, language):
    body = r"""
        int64_t shape[] = {2, 3}, strides[] = {6, 2}, pattern[] = {DLB_ELLIPSIS, 3};
        int64_t rows[] = {DLB_ANY_STRIDE, 1};
        dlb_element_type floats[] = {{{kDLFloat, 16, 1}, false}, {{kDLFloat, 32, 1}, false}};
        float data[16] = {0};
        DLTensor even = {data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, 0}, other = even;
        dlb_contract contract;
        dlb_error error;
        memset(&contract, 0, sizeof contract);
#define SAY(call) puts((call) == DLB_OK ? "ok" : error.message)
        contract.ndim = contract.dtype_count = 2;
        contract.shape = pattern;
        contract.dtypes = floats;
        SAY(dlb_check(&even, 0, &contract, &error));
        other.ndim = 1;
        SAY(dlb_check(&other, 0, &contract, &error));
        other.dtype.code = kDLInt;
        SAY(dlb_check(&other, 0, &contract, &error));
        other = even;
        other.byte_offset = 2;
        SAY(dlb_check(&other, 0, &contract, &error));
        contract.naturally_aligned = true;
        puts(dlb_check(&other, 0, &contract, &error) ? strstr(error.message, "needed") : "ok");
        contract.strides = rows;
        SAY(dlb_check(&even, 0, &contract, &error));
        for (other.byte_offset = 0; other.byte_offset <= 8; other.byte_offset += 4) {
            SAY(dlb_check_exclusive(&even, 0, &other, 0, &error));
        }
    """
    assert run_c(tmp_path, official, language, [OURS], body).splitlines() == [
        "ok",
        "found shape (2), needed (..., 3)",
        "found dtype int32, needed float16 or float32",
        "ok",
        "needed the 4-byte alignment of float32",
        "found shape (2, 3) with strides (6, 2), needed (any, 1)",
        "ok",
        "ok",
        "found memory that another tensor shares, needed its own or the same view",
    ]
