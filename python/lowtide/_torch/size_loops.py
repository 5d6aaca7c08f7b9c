"""Keeps Dynamo from tracing a frame anew for each count of a loop in a function that it calls.

`range(n)` fixes a symbolic `n`. Once two traces of a frame have fixed other values within one
function, that function is traced aside, where it leaves no guard on a size. That trace shows
whether it is pure, and suggests the sizes of its results. The graph then has one call for it, and a
guard that records the function at each call's sizes and compares the results.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dynamo import guards, variables
from torch._dynamo.source import ShapeEnvSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.utils._pytree import tree_leaves, tree_unflatten

from lowtide import _torch
from lowtide._torch import aside, tracer
from lowtide._torch.outlining import Numbers, Operand, Outline, evaluate, name_number
from lowtide._torch.recording import Settings, UnrecordableError

Enclose = Callable[[Outline], Callable[..., Any]]


@dataclass
class _History:
    """Of one function, over the traces of one frame."""

    fixed: dict[int, set[str]] = field(default_factory=dict)  # By trace, its first such guards.
    symbols: dict[int, dict[sympy.Symbol, Any]] = field(default_factory=dict)  # Their values.
    is_whole: bool | None = None  # False once that has been tried.


@contextlib.contextmanager
def enclosing_loops(enclose: Enclose) -> Iterator[None]:
    """The graph calls what `enclose` returns, with a list of tensors and one of integers."""
    original = InliningInstructionTranslator.inline_call
    inline = staticmethod(functools.partial(_inline, original, enclose, {}))
    with mock.patch.object(InliningInstructionTranslator, "inline_call", inline):
        yield


def _inline(
    original: Any, enclose: Enclose, known: dict[Any, Any], tx: Any, *call: Any, **more: Any
) -> Any:
    function, args, kwargs = call[:3]
    inline = functools.partial(original, tx, *call, **more)
    if type(function) is not variables.UserFunctionVariable or not tracer.is_tracing():
        return inline()
    histories: dict[CodeType, _History] = tx.output.frame_state.setdefault("_lowtide_loops", {})
    code, env = function.get_code(), tx.output.shape_env
    if env._suppress_guards_tls():
        return inline()
    history = histories.get(code) or _History()
    if history.is_whole and (given := aside.read_arguments(tx, args, kwargs)):
        try:
            return _call_whole(_Call(tx, function.fn, given, history), inline, enclose, known)
        except UnrecordableError as error:
            history.is_whole = False
            aside.restart(tx, f"{code.co_name} cannot be one call: {error}")

    count = len(env.guards)
    result = inline()
    if fixed := {str(guard.expr) for guard in env.guards[count:] if is_fixing(guard.expr)}:
        histories[code] = history
        history.fixed.setdefault(trace := tracer.count_traces(), fixed)
        history.symbols[trace] = _read_symbols(env)
        earlier = (each for other, each in history.fixed.items() if other != trace)
        varies = any(each - fixed and fixed - each for each in earlier)
        if varies and history.is_whole is None:
            history.is_whole = True
            aside.restart(tx, f"{code.co_name} has fixed another size")
    return result


def is_fixing(guard: sympy.Basic) -> bool:
    return isinstance(guard, sympy.Eq) and bool(guard.rhs.is_Integer)


def _read_symbols(env: Any) -> dict[sympy.Symbol, Any]:
    return dict(env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val)


class _Call:
    """One call of the function in a trace."""

    def __init__(self, tx: Any, function: Any, given: aside.Arguments, history: _History) -> None:
        self.tx, self.function, self.given, self.history = tx, function, given, history
        fakes = list(map(aside.find_example, given.tensors))
        self.operands = [Operand(t.dtype, t.device, t.dim(), t.requires_grad) for t in fakes]
        self.numbers = list(map(_find_expression, given.list_numbers()))
        self.settings = Settings.read()

    def describe(self) -> Any:
        """The same for two calls that one outline serves."""
        form = repr(self.given.leaves), self.given.structure, *self.operands, *self.numbers
        return (
            self.tx.output.root_tracer.graph,
            self.function,
            self.settings,
            form,
            aside.list_changed(self.tx),
        )

    def outline(self, inline: Callable[[], Any]) -> tuple[Outline, Any]:
        """And what the function has returned."""
        returned, lines = aside.trace(self.tx, self.given, inline)
        fakes = [aside.find_example(each) for each in tree_leaves(returned) if _is_tensor(each)]
        symbols = self.history.symbols[tracer.count_traces()] = _read_symbols(
            self.tx.output.shape_env
        )
        bind = functools.partial(_bind, self.function, self.given.leaves, self.given.structure)
        orders = [_find_order(fake, symbols) for fake in fakes]
        made = Outline(bind, self.operands, self.settings, lines, self._at(symbols), orders)
        guesses = [
            [self._guess(_find_expression(size), symbols) for size in fake.shape] for fake in fakes
        ]
        made.settle(guesses, [self._at(symbols | each) for each in self.history.symbols.values()])
        if not fakes or [fake.dtype for fake in fakes] != [each.dtype for each in made.results]:
            raise UnrecordableError("it returns no tensor, or others than when it is traced")
        return made, returned

    def _at(self, symbols: dict[sympy.Symbol, Any]) -> Numbers:
        return tuple(int(number.xreplace(symbols)) for number in self.numbers)

    def _guess(self, size: sympy.Expr, symbols: dict[sympy.Symbol, Any]) -> list[sympy.Expr]:
        """Without guards, a traced size may hold only for this count of the loop."""
        names = {n: name_number(i) for i, n in enumerate(self.numbers) if not n.is_Integer}
        own, value = size.xreplace(names), int(size.xreplace(symbols))
        traced = [own] if own.free_symbols <= set(names.values()) else []
        factors = ((value // max(int(n.xreplace(symbols)), 1), name) for n, name in names.items())
        multiples = [factor * name for factor, name in factors]
        return traced + multiples if own.is_Atom else multiples + traced

    def guard(self, outline: Outline) -> None:
        symbols = sorted(set().union(*(number.free_symbols for number in self.numbers)), key=str)
        sources = [self.tx.output.shape_env.var_to_sources[symbol][0].name for symbol in symbols]
        names = {symbol: name_number(place) for place, symbol in enumerate(symbols)}
        formulas = [number.xreplace(names) for number in self.numbers]

        def holds(*values: int) -> bool:
            return outline.accepts(tuple(evaluate(formula, values) for formula in formulas))

        def add(builder: Any, _: Any) -> None:
            code = f"runs_as_traced({', '.join(sources)})"
            scope = {**guards._get_closure_vars(), "runs_as_traced": holds}
            builder.add_python_lambda_leaf_guard_to_root([code], [f"{code}  # {name}"], scope)

        name = self.function.__qualname__
        self.tx.output.guards.add(ShapeEnvSource().make_guard(add))


def _call_whole(
    call: _Call, inline: Callable[[], Any], enclose: Enclose, known: dict[Any, Any]
) -> Any:
    if (key := call.describe()) not in known:
        outline, returned = call.outline(inline)
        call.guard(outline)
        known[key] = enclose(outline), returned
    run, returned = known[key]
    args = tuple([each.as_proxy() for each in of] for of in (call.given.tensors, call.given.sizes))
    proxy = call.tx.output.create_proxy("call_function", run, args, {})
    results: Any = wrap_fx_proxy(call.tx, proxy)
    return aside.rebuild(returned, iter(results.items))


def _bind(function: Any, leaves: list[Any], structure: Any, tensors: Any, sizes: Any) -> Any:
    given = {torch.Tensor: tensors, int: sizes}
    values = [given[x.kind][x.place] if isinstance(x, aside.Hole) else x for x in leaves]
    args, kwargs = tree_unflatten(values, structure)
    return functools.partial(function, *args, **kwargs)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, variables.TensorVariable)


def _find_expression(size: Any) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else _torch.expression(size)


def _find_order(fake: torch.Tensor, symbols: dict[sympy.Symbol, Any]) -> list[int]:
    strides = [int(_find_expression(stride).xreplace(symbols)) for stride in fake.stride()]
    dims = list(range(fake.dim()))
    return sorted(dims, key=lambda dim: -strides[dim]) if all(strides) else dims
