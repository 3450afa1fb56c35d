"""The ExecuTorch programs under test, and the eager models that are their oracles."""

from functools import partial

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import nn
from torch.export import Dim

IMAGE = (2, 3, 12, 10)

with torch.random.fork_rng():
    torch.manual_seed(0)
    NET = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 4, 3),
    ).eval()


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def traced(model, *inputs, dynamic=None):
    if not isinstance(model, nn.Module):
        model, dynamic = Function(model), dynamic and (dynamic,)
    return torch.export.export(model, inputs, dynamic_shapes=dynamic)


def lowered(methods, *, xnnpack=False, constants=None, **config):
    partitioner = [XnnpackPartitioner()] if xnnpack else None
    edge = to_edge_transform_and_lower(methods, partitioner=partitioner, constant_methods=constants)
    return edge.to_executorch(ExecutorchBackendConfig(**config)).buffer


def channels_last(*shape):
    return torch.zeros(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def conv_net(example, xnnpack, dynamic=None):
    return lowered(traced(NET, example, dynamic=dynamic), xnnpack=xnnpack)


def double(x):
    return x + x


def mixed(x, count, scale, flag, nothing):
    return x * count * scale, count, None, x.sum()


def assorted():
    bounds = ({0: Dim("n", max=4), 2: Dim("h", max=8)},)
    dtypes = (torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.float64)
    methods = {
        "forward": traced(lambda x: x.permute(2, 0, 1), torch.zeros(2, 3, 4)),
        "dynamic": traced(double, channels_last(2, 3, 4, 5), dynamic=bounds),
        "volume": traced(double, channels_last(2, 3, 4, 5, 6)),
        "mixed": traced(mixed, torch.zeros(2, 3), 3, 1.5, True, None),
        "pick": traced(lambda x, i: x[i], torch.zeros(4, 3), torch.tensor([0, 1])),
        "mutate": traced(lambda x: x.add_(1) * 2, torch.zeros(2, 3)),
        "dtypes": traced(
            lambda *xs: [x.T for x in xs], *(torch.zeros(2, 3, dtype=dtype) for dtype in dtypes)
        ),
    }
    return lowered(methods, constants={"answer": 42})


def unusual_orders():
    methods = {
        "permuted": traced(double, torch.zeros(2, 3, 4).permute(2, 0, 1)),
        "one_channel": traced(double, channels_last(2, 1, 4, 5)),
    }
    return lowered(methods, xnnpack=True)


def unplanned():
    methods = {
        "forward": traced(double, torch.zeros(2, 3)),
        "mutate": traced(lambda x: x.add_(1) * 2, torch.zeros(2, 3)),
    }
    planning = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    return lowered(methods, memory_planning_pass=planning)


class Accumulator(nn.Module):
    def __init__(self, *, writes):
        super().__init__()
        self.writes = writes
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(x).clone() if self.writes else self.total + x


def stateful(shared):
    methods = {
        "add": traced(Accumulator(writes=True), torch.zeros(4)),
        "peek": traced(Accumulator(writes=False), torch.zeros(4)),
        "other": traced(double, torch.zeros(64)),
    }
    return lowered(
        methods,
        passes=[InitializedMutableBufferPass(["total"])],
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=shared),
        emit_mutable_buffer_names=shared,
    )


RECIPES = {
    "portable-contiguous": partial(conv_net, torch.zeros(IMAGE), False),
    "portable-channels_last": partial(conv_net, channels_last(*IMAGE), False),
    "xnnpack-contiguous": partial(conv_net, torch.zeros(IMAGE), True),
    "xnnpack-channels_last": partial(conv_net, channels_last(*IMAGE), True),
    "xnnpack-dynamic": partial(
        conv_net, channels_last(*IMAGE), True, ({0: Dim("n", max=4), 2: Dim("h", min=4, max=16)},)
    ),
    "assorted": assorted,
    "unusual-orders": unusual_orders,
    "unplanned": unplanned,
    "awkward-name": lambda: lowered({"red\x1b[31m": traced(double, torch.zeros(2))}),
    "private-state": partial(stateful, False),
    "shared-state": partial(stateful, True),
    "external-weights": lambda: lowered(
        traced(nn.Linear(2, 2), torch.zeros(1, 2)), external_constants=True
    ),
}
