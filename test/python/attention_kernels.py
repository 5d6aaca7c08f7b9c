"""What the attention kernels of a GPU assume, stated apart from Lowtide's own code.

`enforced` holds the dry GPU's calls to it. `on_the_host` gives those operators values on the CPU.
"""

import contextlib
import functools
import inspect
import math
import warnings

import torch
import torch.nn.functional as F

KERNELS = ("flash", "efficient", "cudnn")


def list_operators():
    for kernel in KERNELS:
        for suffix in ("", "_backward"):
            yield (
                kernel,
                getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention{suffix}").default,
            )


def name_arguments(op, args, kwargs):
    formals = op._schema.arguments
    defaults = {formal.name: formal.default_value for formal in formals}
    given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    return {name.rstrip("_"): value for name, value in given.items()}


def find_order(tensor):
    dims = [dim for dim in range(4) if tensor.shape[dim] > 1]
    return sorted(dims, key=tensor.stride)


def check(kernel, given):
    query, key, out, mask = (given.get(name) for name in ("query", "key", "out", "attn_bias"))
    for tensor in (query, key, given["value"], out, mask):
        assert tensor is None or tensor.data_ptr() % 16 == 0, "an operand is not aligned"
    if kernel == "efficient" and mask is not None:
        steps = (step for n, step in zip(mask.shape, mask.stride()[:-1], strict=False) if n > 1)
        assert all(step * mask.itemsize % 16 == 0 for step in steps), "a row is not aligned"
    if kernel == "cudnn":
        assert 1 not in (query.shape[2], key.shape[2]), "cuDNN is given a length of 1"
    if out is None:
        return
    assert given["logsumexp"].is_contiguous()
    if kernel == "efficient":
        assert out.shape[2] == 1 or out.stride(2) == out.shape[1] * out.shape[3], "o_strideM"
        assert given["logsumexp"].shape[2] % 32 == 0
    if kernel == "cudnn" and is_called_by_lowtide():
        for tensor in (out, given["grad_out"]):
            assert tensor.stride() == out.stride(), "the key of cuDNN's graph has no such strides"
            assert 0 in query.stride() or find_order(tensor) == find_order(query)


def is_called_by_lowtide():
    frame = inspect.currentframe()
    while frame and not frame.f_code.co_filename.endswith("tiled_attention.py"):
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def registered(key, make):
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for kernel, op in list_operators():
                library.impl(op, make(kernel, op), key, with_keyset=True, allow_override=True)
        yield


def enforced():
    def make(kernel, op):
        original = torch.library.get_kernel(op, "CUDA")

        def run(keys, *args, **kwargs):
            check(kernel, name_arguments(op, args, kwargs))
            return original.call_boxed(keys, *args, **kwargs)

        return run

    return registered("CUDA", make)


@contextlib.contextmanager
def on_the_host(spoil=None):
    """Gives the list of the calls, each as its name with the sizes and strides of its tensors.

    `spoil` may change the arguments of a call, as a kernel with a fault would misread them.
    """
    calls = []

    def run(kernel, op, _, *args, **kwargs):
        given = name_arguments(op, args, kwargs)
        check(kernel, given)
        tensors = [value for value in given.values() if torch.is_tensor(value) and value.dim() > 2]
        calls.append((op.name(), *((t.shape, t.stride()) for t in tensors)))
        return (backward if "out" in given else forward)(kernel, spoil(given) if spoil else given)

    with registered("CPU", lambda kernel, op: functools.partial(run, kernel, op)):
        yield calls


def find_scores(given):
    query = given["query"]
    key, value = (
        given[n].repeat_interleave(query.shape[1] // given[n].shape[1], 1) for n in ("key", "value")
    )
    scale = given["scale"] or 1 / math.sqrt(query.shape[3])
    scores = scale * query @ key.mT
    if given.get("attn_bias") is not None:
        scores = scores + given["attn_bias"]
    if given["is_causal"]:
        assert query.shape[2] == key.shape[2], "kernels disagree on the diagonal of a rectangle"
        scores = scores + torch.full(scores.shape[2:], -math.inf).triu(1)
    return scores, key, value, scale


def by_token(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def forward(kernel, given):
    scores, _, value, _ = find_scores(given)
    query, statistics, out = given["query"], scores.logsumexp(-1), scores.softmax(-1) @ value
    state, lengths = [torch.zeros((), dtype=torch.long) for _ in range(2)], scores.shape[2:]
    if kernel == "efficient":
        return by_token(out), F.pad(statistics, (0, -lengths[0] % 32), value=math.inf), *state
    if kernel == "flash":
        state = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    statistics = (
        statistics.contiguous()[..., None] if kernel == "cudnn" else statistics.contiguous()
    )
    return (
        torch.empty_like(query).copy_(out),
        statistics,
        None,
        None,
        *lengths,
        *state,
        torch.empty(0),
    )


def backward(kernel, given):
    scores, key, value, scale = find_scores(given)
    query, tangent = given["query"], given["grad_out"]
    weights = (scores - given["logsumexp"].flatten(2)[..., : query.shape[2], None]).exp()
    of_scores = scale * weights * (tangent @ value.mT - (tangent * given["out"]).sum(-1, True))
    gradients = {
        "query": of_scores @ key,
        "key": of_scores.mT @ query,
        "value": weights.mT @ tangent,
    }
    results = []
    for name, gradient in gradients.items():
        total = gradient.unflatten(1, (given[name].shape[1], -1)).sum(2)
        is_alike = kernel != "efficient"
        results.append(torch.empty_like(given[name]).copy_(total) if is_alike else by_token(total))
    return (*results, None) if kernel == "efficient" else tuple(results)
