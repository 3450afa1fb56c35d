"""The stand-in for the CUDA driver. No test may leave a finding, or anything held."""

import contextlib
import gc

import pytest

from dlpack_bridge._adapters import registry
from tests.devices import stand_in
from tests.devices.mocks import A, B
from tests.devices.simulator import Simulator
from tests.support import missing


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    header = stand_in.cuda_header() or missing("cuda.h: pip install nvidia-cuda-runtime")
    return stand_in.build(tmp_path_factory.mktemp("cuda"), header)


@contextlib.contextmanager
def using(path):
    earlier = stand_in.use_library(path)
    try:
        yield
    finally:
        stand_in.use_library(earlier)


@pytest.fixture
def unchecked_cuda(library, monkeypatch):
    # A mock framework of another test would offer its streams and its kernels.
    monkeypatch.setattr(registry, "_registered", {})
    with using(library), contextlib.closing(Simulator(library)) as simulator:
        simulator.create_stream(A), simulator.create_stream(B)
        yield simulator
        gc.collect()
        simulator.finish()


@pytest.fixture
def cuda(unchecked_cuda):
    yield (simulator := unchecked_cuda)
    gc.collect()
    simulator.finish()
    assert simulator.findings == []
    assert (simulator.allocations, simulator.registrations, simulator.context_depth) == ({}, {}, 0)


@pytest.fixture
def no_driver(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    with using("libno_such_cuda.so"):
        yield
