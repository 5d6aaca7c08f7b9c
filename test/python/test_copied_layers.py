"""Dynamo copies its trace of a layer only where tracing the layer would have given the same."""

import contextlib
import random
import re
import types
from unittest import mock

import pytest
import torch
import transformers
from torch import fx, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import lowtide._backend  # noqa: F401
from lowtide._torch import repeats, tracer
from lowtide._torch.copies import calls, template

WIDTH, DEPTH = 4, 7
STATE = types.SimpleNamespace(scale=1, first=None, layer=None)
SPECIAL = set()


class Block(nn.Module):
    """`ending` gets the block, its result and its other arguments."""

    def __init__(self, number, ending):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH))
        self.number, self.ending, self.scale, self.function = number, ending, 2, torch.tanh
        self.settings = {"shift": 1}

    def forward(self, x, *more):
        y = self.function(x * self.weight) * self.scale + self.settings["shift"]
        return self.ending(self, y, *more)


class Stack(nn.Module):
    """`call` gets a block, its input and what `begin` has returned."""

    def __init__(self, ending=lambda b, y: y, call=lambda b, x, _: b(x), begin=lambda s, x: None):
        super().__init__()
        self.blocks = nn.ModuleList(Block(number, ending) for number in range(DEPTH))
        self.call, self.begin = call, begin

    def forward(self, x):
        x = x.sin() * self.blocks[0].weight
        given = self.begin(self, x)
        for block in self.blocks:
            x = self.call(block, x, given)
        return x, getattr(given, "keys", None)


def spell(graph):
    """Each input by its source, and each other node by its number."""
    sources = {n: n.meta["grapharg"].source.name for n in graph.nodes if "grapharg" in n.meta}
    nodes = [node for node in graph.nodes if node not in sources]
    names = sources | {node: number for number, node in enumerate(nodes)}
    for node in nodes:
        if body := repeats.find_body(node):
            yield from spell(body.graph)
        elif node.op != "placeholder":
            args = fx.map_arg((node.args, node.kwargs), names.get)
            value = tree_map_only(torch.Tensor, repeats.describe_value, repeats.find_example(node))
            paths = list(node.meta.get("nn_module_stack", {}).values())
            lines = (node.meta.get("stack_trace") or "").rpartition('File "')[2]
            target = getattr(node.target, "__name__", None) or str(node.target)
            yield target, str(args), str(value), paths, lines


def spell_guard(guard):
    keywords = getattr(guard.create_fn, "keywords", {})
    named = {key: getattr(x, "name", x) for key, x in keywords.items() if key != "value"}
    return re.sub(
        r"(dict___|_c)\d+", "", f"{guard.name} {guard.inner_create_fn().__name__} {named}"
    )


def trace(function, *args, may_copy=True, dynamic=False, **kwargs):
    """The compiled function, what Dynamo has made of its first call, and the layers it copied."""
    seen, make = types.SimpleNamespace(nodes=[], guards=set(), copied=[]), template.Copy.make
    pending = []

    @tracer.adjusted
    def backend(module, inputs):
        output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
        seen.nodes += spell(module.graph)
        seen.guards |= set(map(spell_guard, output.guards))
        seen.copied += [layer for owner, layer in pending if owner is output]
        return module.forward

    def note(copy):
        pending.append((copy._tx.output, copy._call.layer.value))
        return make(copy)

    torch.compiler.reset()
    random.seed(0)
    seen.compiled = torch.compile(function, backend=backend, dynamic=dynamic)
    with (
        mock.patch.object(template.Copy, "make", note),
        contextlib.nullcontext() if may_copy else mock.patch.object(calls, "_may_copy", is_never),
    ):
        seen.result = seen.compiled(*args, **kwargs)
    return seen


def is_never(*_):
    return False


def compare(model, *args, **kwargs):
    """Returns the layers that were copied."""
    args = args or [torch.randn(3, WIDTH)] * ("input_ids" not in kwargs)
    before = dict(vars(STATE))
    whole = trace(model, *args, may_copy=False, **kwargs)
    vars(STATE).update(before)
    copied = trace(model, *args, **kwargs)
    vars(STATE).update(before)
    assert whole.nodes and not whole.copied
    assert copied.nodes == whole.nodes
    assert copied.guards >= whole.guards
    return copied.copied


def number_copies(model, **kwargs):
    return [layer.number for layer in compare(model, **kwargs) if isinstance(layer, Block)]


def with_scale(block, y):
    before, STATE.scale = STATE.scale, 3
    y = y * STATE.scale
    STATE.scale = before
    return y


def without_casts(block, y):
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        shift = y.mean()
    return y - shift


def with_hook(block, y):
    y.register_hook(torch.neg)
    return y


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, tangent):
        return 2 * tangent


PLAIN = {
    "plain": {},
    "checkpoint": {"call": lambda b, x, _: checkpoint(b, x, use_reentrant=False)},
    "inner-checkpoint": {"ending": lambda b, y: checkpoint(torch.cos, y, use_reentrant=False)},
    "function": {"ending": lambda b, y: Doubled.apply(y)},
    "hook": {"ending": with_hook},
    "settings": {"ending": without_casts},
    "tuple": {"ending": lambda b, y: (y, None, [y.t() * 2]), "call": lambda b, x, _: b(x)[0]},
    "passed-on": {
        "begin": lambda s, x: {"bias": x.cos()},
        "ending": lambda b, y, given: (y + given["bias"], given["bias"]),
        "call": lambda b, x, given: torch.mul(*b(x, given)),
    },
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("given", PLAIN.values(), ids=PLAIN)
def test_the_graph_and_the_guards_are_those_of_a_whole_trace(given, dynamic):
    assert number_copies(Stack(**given), dynamic=dynamic)[-4:] == [3, 4, 5, 6]


def test_a_variable_may_be_set_and_set_back():
    assert number_copies(Stack(with_scale)) == [3, 4, 5, 6]


@pytest.mark.parametrize(
    "ending",
    [lambda b, y: (y, b.weight), lambda b, y: (y, STATE.first.get(b, 1))],
    ids=["weight", "identity"],
)
def test_a_layer_that_ran_twice_is_no_evidence_for_another(ending):
    def run(x):
        STATE.first = {blocks[0]: 2}
        for number in 0, 0, 0, 0, 1:
            x = torch.mul(*blocks[number](x))
        return x

    blocks = Stack(ending).blocks
    assert set(number_copies(run)) <= {0}


def test_kinds_may_alternate():
    model = Stack()
    for block in model.blocks[::2]:
        block.scale = 3
    assert number_copies(model)[-2:] == [5, 6]


CHANGES = {
    "number": lambda block: setattr(block, "scale", 3),
    "type": lambda block: setattr(block, "scale", 2.0),
    "function": lambda block: setattr(block, "function", torch.cos),
    "item": lambda block: block.settings.update(shift=2),
    "frozen": lambda block: block.weight.requires_grad_(False),
    "shape": lambda block: setattr(block, "weight", nn.Parameter(torch.randn(1))),
    "forward": lambda block: setattr(block, "forward", torch.cos),
    "hook": lambda block: block.register_forward_hook(lambda _, x, y: -y),
    "pre-hook": lambda block: block.register_forward_pre_hook(lambda _, x: -x[0]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_layer_that_differs_is_traced(change):
    model = Stack()
    change(model.blocks[4])
    assert [number for number in number_copies(model) if number > 2] == [3, 5, 6]


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_change_to_a_copied_layer_is_noticed(change):
    model, x = Stack(), torch.randn(3, WIDTH)
    seen = trace(model, x)
    count = len(seen.nodes)
    assert model.blocks[5] in seen.copied
    change(model.blocks[5])
    torch.testing.assert_close(seen.compiled(x), model(x))
    assert len(seen.nodes) > count


def store_first(stack, x):
    STATE.first = x


def store_table(stack, x):
    STATE.first = {stack.blocks[5]: 2}


def pass_on(block, x, given):
    return block(x, given)


def change_fifth(stack, x):
    stack.blocks[5].scale = 7


def count(block, y):
    STATE.scale += 1
    return y


def in_place(block, y, given):
    given.add_(1)
    return y + given


TRAPS = {
    "own-number": {"ending": lambda b, y: -y if b.number == 5 else y},
    "own-number-by-vars": {"ending": lambda b, y: -y if 5 in [vars(b)["number"]] else y},
    "identity": {"ending": lambda b, y: -y if b is STATE.layer else y},
    "member": {"ending": lambda b, y: -y if b in SPECIAL else y},
    "id": {"ending": lambda b, y: -y if id(b) == STATE.scale else y},
    "last": {
        "begin": lambda s, x: s.blocks[5],
        "ending": lambda b, y, last: -y if b is last else y,
        "call": pass_on,
    },
    "early": {
        "begin": lambda s, x: list(s.blocks)[:5],
        "ending": lambda b, y, early: -y if b in early else y,
        "call": pass_on,
    },
    "fast-weights": {
        "begin": lambda s, x: {b.weight: 2 for b in list(s.blocks)[5:]},
        "ending": lambda b, y, fast: y * fast.get(b.weight, 1),
        "call": pass_on,
    },
    "stored-table": {"begin": store_table, "ending": lambda b, y: y * STATE.first.get(b, 1)},
    "stored-set": {
        "begin": lambda s, x: setattr(STATE, "first", {s.blocks[5]}),
        "ending": lambda b, y: -y if b in STATE.first else y,
    },
    "model": {
        "begin": lambda s, x: s,
        "ending": lambda b, y, stack: -y if b is stack.blocks[5] else y,
        "call": pass_on,
    },
    "weight-from-outside": {"ending": lambda b, y: y * STATE.layer.weight},
    "stored-input": {"begin": store_first, "ending": lambda b, y: y + STATE.first},
    "changed-beforehand": {"begin": change_fifth},
    "gradient": {"ending": lambda b, y: y if b.weight.grad is None else -y},
    "counter": {"ending": count},
    "random": {"ending": lambda b, y: y * random.random()},
    "in-place": {"begin": lambda s, x: x * 1, "ending": in_place, "call": pass_on},
    "list": {
        "begin": lambda s, x: [],
        "ending": lambda b, y, seen: seen.append(y) or y * len(seen),
        "call": pass_on,
    },
    "view": {"ending": lambda b, y, x: x.t().t(), "call": lambda b, x, _: b(x, x)},
    "data-size": {"ending": lambda b, y: y + y[y > 0].sum()},
    "derivative": {
        "call": lambda b, x, _: x + torch.autograd.grad(b(x).sum(), x, create_graph=True)[0]
    },
}


@pytest.mark.parametrize("given", TRAPS.values(), ids=TRAPS)
def test_what_may_go_otherwise_in_another_layer_is_traced(given, monkeypatch):
    model = Stack(**given)
    model.blocks[5].weight.grad = torch.ones(WIDTH)
    monkeypatch.setattr(STATE, "layer", model.blocks[5])
    monkeypatch.setattr(STATE, "scale", id(model.blocks[5]))
    monkeypatch.setitem(globals(), "SPECIAL", {model.blocks[5]})
    copied = number_copies(model)
    assert 5 not in copied or given is TRAPS["stored-input"]


@pytest.mark.parametrize(
    "between",
    [
        lambda: setattr(STATE, "scale", 2),
        lambda: STATE.first.append(1),
        lambda: torch.set_grad_enabled(False),
    ],
    ids=["attribute", "stored-list", "setting"],
)
def test_a_change_between_two_layers_is_seen(between):
    def run(x):
        STATE.first = []
        for number, block in enumerate(blocks):
            if number == 5:
                between()
            x = block(x)
        torch.set_grad_enabled(True)
        return x

    blocks = Stack(lambda b, y: y * STATE.scale * len(STATE.first)).blocks
    assert number_copies(run) == [3, 4]


class Cache:
    def __init__(self, odd=None):
        self.keys, self.odd, self.count = [], odd, 0

    def update(self, key, number, options):
        self.keys.append(key * number)
        self.count += 1
        return self.odd(key) if self.odd and number == 5 else key + options["shift"]


def with_cache(ending, odd=None):
    return Stack(ending, pass_on, lambda s, x: Cache(odd))


def update(block, y, cache):
    return cache.update(y, block.number, {"shift": y.cos()}).sin()


def update_by_number(block, y, cache):
    number = block.number
    y = cache.update(y, number, {"shift": 1})
    return -y if number == 5 else y


def update_within_scale(block, y, cache):
    before, STATE.scale = STATE.scale, 3
    y = update(block, y, cache)
    STATE.scale = before
    return y


@pytest.mark.parametrize(
    ("model", "copies"),
    [
        (lambda: with_cache(update), 4),
        (lambda: with_cache(update, torch.exp), 4),
        (lambda: with_cache(update_within_scale), 4),
        (lambda: with_cache(update, lambda key: key), 0),
        (lambda: with_cache(update, lambda key: key[:1] * 2), 0),
        (lambda: with_cache(update, lambda key: key.mul_(2) + 1), 0),
        (lambda: with_cache(update_within_scale, lambda key: key * STATE.scale), 0),
        (lambda: with_cache(update_by_number), 0),
        (lambda: with_cache(lambda b, y, c: update(b, -y if c.count == 5 else y, c)), 0),
        (lambda: with_cache(lambda b, y, c: update(b, y, c) + c.keys[-1]), 0),
    ],
    ids="plain other-work scale alias shape in-place fenced number attribute item".split(),  # noqa: SIM905
)
def test_a_method_of_an_argument_is_traced_for_each_copy(model, copies):
    assert min(len(number_copies(model())), 4) == copies


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_decoder_with_the_defaults_of_transformers(checkpoints):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": DEPTH}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=16, **sizes, **heads))
    if checkpoints:
        model.gradient_checkpointing_enable()
    tokens = torch.randint(16, (2, 5))
    copied = compare(model.train(), input_ids=tokens, labels=tokens, use_cache=not checkpoints)
    assert set(model.model.layers[3:]) <= set(copied)
