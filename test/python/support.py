import copy
import itertools
import re
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import lowtide
from lowtide import _native
from lowtide._emit.lowerings import has_lowering
from lowtide._torch import aot
from lowtide._trace.capture import capture

DEFAULTS = {}  # The options that pytest's --target stands for.
REACHED = []  # An entry for each call of a graph in this test, and each graph that ran unplanned.


def compiled(function, dynamic=None, **options):
    options = DEFAULTS | options
    return torch.compile(function, backend="lowtide", options=options or None, dynamic=dynamic)


def traced(function, *args):
    """`function` without its Python control flow, which Dynamo would stop at."""
    return make_fx(function)(*args).forward


def capture_graph(function, *args):
    """The `Graph` that the backend would get, before any rewrite."""
    found = []

    def keep(joint):
        found.append(capture(joint, has_lowering).graph)

    def backend(module, inputs):
        aot.trace(module, inputs, keep)
        return module.forward

    torch.compile(function, backend=backend, fullgraph=True)(*args)
    return found[0]


SIMPLIFYING = """
    drop-absent share-casts generate-picks skip-rows choose-layouts unfold-convolutions widen-calls
"""


def simplify(plan=None):
    """The graph of `plan`, by default the last one, after the passes that choose its calls."""
    return run_opt(plan or lowtide.plans()[-1], *(f"--tide-{name}" for name in SIMPLIFYING.split()))


def run_opt(plan, *flags):
    with tempfile.TemporaryDirectory() as folder:
        plan.save_mlir(path := Path(folder, "graph.mlir"))
        return subprocess.check_output([_native.find("lowtide-opt"), *flags, path], text=True)


def list_calls(graph):
    return re.findall(r'tide.call \w+ "\w+::(\w+)', graph)


def leaf(*sizes, dtype=torch.float32):
    return torch.randn(*sizes, dtype=dtype, requires_grad=True)


def mlp(layers=4, width=32, dropout=0.0):
    def block():
        grow, shrink = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        return nn.Sequential(nn.LayerNorm(width), grow, nn.GELU(), nn.Dropout(dropout), shrink)

    return nn.Sequential(*(block() for _ in range(layers)))


def run_step(function, args, kwargs):
    """Differentiate every output against fixed random tangents. Return all that can be compared."""
    args = [a.detach().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a for a in args]
    torch.manual_seed(1)
    outputs = [o for o in tree_leaves(function(*args, **kwargs)) if torch.is_tensor(o)]
    found = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    generator = torch.Generator().manual_seed(2)
    roots = [output for output in outputs if output.requires_grad]
    tangents = [
        torch.randn(root.shape, generator=generator, device="cpu").to(root) for root in roots
    ]
    torch.autograd.backward(roots, tangents)
    found |= {f"grad {i}": a.grad for i, a in enumerate(args) if torch.is_tensor(a)}
    if isinstance(function, nn.Module):
        found |= {f"grad of parameter {i}": p.grad for i, p in enumerate(function.parameters())}
        found |= {f"buffer {index}": buffer for index, buffer in enumerate(function.buffers())}
    return found


def assert_same(got, want, tolerance=1e-4):
    """The tolerance is relative to each tensor's largest element, or a share of the largest's."""
    assert got.keys() == want.keys()
    sizes = {
        name: value.abs().nan_to_num(0, 0, 0).max().item()
        for name, value in want.items()
        if value is not None and value.is_floating_point() and value.numel()
    }
    floor = 0.01 * max((size for name, size in sizes.items() if "parameter" in name), default=1)
    for name, value in want.items():
        limit = tolerance * max(sizes[name], floor) if name in sizes else 0
        assert_close(
            got[name], value, rtol=0, atol=limit, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}"
        )


def assert_agrees(function, *args, kwargs=None, tolerance=1e-4, **options):
    twin = copy.deepcopy(function) if isinstance(function, nn.Module) else function
    want = run_step(function, args, kwargs or {})
    before = len(REACHED)
    got = run_step(compiled(twin, **options), args, kwargs or {})
    assert len(REACHED) > before, "no graph reached Lowtide, so eager was compared with itself"
    assert_same(got, want, tolerance)
    return got, want


def assert_same_gradients(model, twin):
    def gradients(module):
        return {f"parameter {index}": p.grad for index, p in enumerate(module.parameters())}

    assert_same(gradients(twin), gradients(model))


def memory_use(action):
    """The most bytes that PyTorch's allocator holds for `action`, and how many it leaves held."""
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    device = torch.get_default_device().type
    events = [event for event in events if event.device_type().name.lower() == device]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes, initial=0)), sum(changes)
