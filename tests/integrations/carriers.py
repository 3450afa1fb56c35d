"""Ways to call a function on a PyTorch tensor that a gradient or a trace follows.

Each returns what the function returned, and makes a `BridgeWarning` an error.
"""

import warnings

import dlpack_bridge as db
from tests.support import need

torch = need("torch")


def _strictly(function, x):
    with warnings.catch_warnings(action="error", category=db.BridgeWarning):
        return function(x)


def requiring_grad(function, x):
    return _strictly(function, x.clone().requires_grad_())


def as_dual(function, x):
    forward_ad = torch.autograd.forward_ad
    with warnings.catch_warnings(action="ignore"), forward_ad.dual_level():
        return _strictly(function, forward_ad.make_dual(x, torch.ones_like(x)))


def _under(trace, function, x):
    results = []

    def traced(x):
        results.append(_strictly(function, x))
        return x + 1

    with warnings.catch_warnings(action="ignore"):  # the tracers are deprecated, and say so
        trace(traced, x)
    return results[0]


def under_jit_trace(function, x):
    return _under(lambda f, x: torch.jit.trace(f, x, check_trace=False), function, x)


def under_make_fx(function, x):
    make_fx = need("torch.fx.experimental.proxy_tensor").make_fx
    return _under(lambda f, x: make_fx(f)(x), function, x)


CARRIERS = [requiring_grad, as_dual, under_jit_trace, under_make_fx]
