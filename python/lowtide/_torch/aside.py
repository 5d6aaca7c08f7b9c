"""Has Dynamo trace a call into a graph that is thrown away, to learn whether the call is pure.

The guards on the globals that it reads are kept. Those on sizes are not.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import torch
from torch._dynamo import exc, guards, variables
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import base, functions
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols
from torch.utils._pytree import tree_flatten, tree_leaves

from lowtide._torch.recording import Lines, Settings, UnrecordableError

_CONSTANTS = type(None), bool, int, float, str, torch.dtype, torch.device
_SEQUENCES = {variables.TupleVariable: tuple, variables.ListVariable: list}
# Dynamo does not run these as Python does. It looks through a cache, and traces NumPy's draws.
_UNLIKE_PYTHON = functions.WrapperUserFunctionVariable, variables.NumpyVariable
_NUMBERS = variables.ConstantVariable, SymNodeVariable
_TABLES = variables.ConstDictVariable, variables.SetVariable  # type: ignore[attr-defined]
_EXISTING = base.AttributeMutationExisting, base.ValueMutationExisting


@dataclass(frozen=True)
class Hole:
    """Stands for one of a call's tensors, or of its symbolic integers."""

    kind: type
    place: int


class Arguments(NamedTuple):
    """Of a call. `leaves` are constants and holes."""

    tensors: list[Any]
    sizes: list[Any]
    leaves: list[Any]
    structure: Any

    def list_numbers(self) -> list[Any]:
        shapes = (find_example(tensor).shape for tensor in self.tensors)
        return [*(size for shape in shapes for size in shape), *(n.sym_num for n in self.sizes)]


def find_example(tensor: Any) -> Any:
    return tensor.as_proxy().node.meta["example_value"]


def is_transformed() -> bool:
    has_duals = torch.autograd.forward_ad._current_level >= 0
    return has_duals or torch._C._functorch.peek_interpreter_stack() is not None


def restart(tx: Any, reason: str) -> NoReturn:
    """Have Dynamo trace the frame again, and not expect it to go the same way."""
    tx.speculation_log.clear()
    raise exc.RestartAnalysis(restart_reason=reason)


def list_frames(tx: Any) -> Iterator[Any]:
    """That which is being traced, and its callers."""
    while tx is not None:
        yield tx
        tx = tx.parent


def find_scope(output: Any) -> dict[str, Any]:
    """The names with which Dynamo spells the source of a value."""
    return {**guards._get_closure_vars(), "L": output.local_scope, "G": output.global_scope}


def list_reached(output: Any, roots: list[Any]) -> list[Any]:
    """The variables that `roots` hold, as keys too, or in attributes that the trace has stored."""
    reached: list[Any] = []
    seen: dict[int, Any] = {}
    base.VariableTracker.visit(reached.append, roots, seen)
    for each in reached:  # It grows meanwhile. PyTorch 2.11 cannot visit what the trace has stored.
        stored = output.side_effects.store_attr_mutations.get(each)
        items = vars(each).get("items")
        keys = [key.vt for key in items if hasattr(key, "vt")] if isinstance(items, dict) else []
        base.VariableTracker.visit(reached.append, [stored, keys], seen)
    return reached


def read_arguments(tx: Any, args: Any, kwargs: dict[str, Any]) -> Arguments | None:
    """None unless they are plain data, with a symbolic size, under no transform or mode."""
    if is_transformed() or tx.symbolic_torch_function_state.mode_stack:
        return None
    try:
        values = list(map(_unpack, args)), {name: _unpack(arg) for name, arg in kwargs.items()}
    except UnrecordableError:
        return None
    leaves, structure = tree_flatten(values)
    found: dict[type, dict[Any, Any]] = {torch.Tensor: {}, int: {}}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, base.VariableTracker):
            kind, node = torch.Tensor if leaf.is_tensor() else int, leaf.as_proxy().node
            found[kind].setdefault(node, leaf)
            leaves[index] = Hole(kind, list(found[kind]).index(node))
    given = Arguments([*found[torch.Tensor].values()], [*found[int].values()], leaves, structure)
    numbers = given.list_numbers()
    is_symbolic = free_symbols(numbers) and not has_free_unbacked_symbols(numbers)
    return given if given.tensors and is_symbolic else None


def _unpack(variable: Any) -> Any:
    """Tuples, lists and constants as they are, around the variables of tensors and sizes."""
    variable = variable.realize()
    if kind := _SEQUENCES.get(type(variable)):
        return kind(map(_unpack, variable.items))
    if type(variable) is variables.TensorVariable:
        fake = find_example(variable)
        if type(fake) is FakeTensor and fake.layout == torch.strided:
            return variable
    elif isinstance(variable, SymNodeVariable):
        if isinstance(variable.sym_num, torch.SymInt):
            return variable
    elif variable.is_python_constant() and type(variable.as_python_constant()) in _CONSTANTS:
        return variable.as_python_constant()
    raise UnrecordableError("it takes or returns more than tensors and constants")


def rebuild(value: Any, tensors: Iterator[Any]) -> Any:
    """The variable for what `trace` has returned, with other tensors."""
    for variable, kind in _SEQUENCES.items():
        if type(value) is kind:
            items = [rebuild(item, tensors) for item in value]
            return variable(items, mutation_type=base.ValueMutationNew())
    is_tensor = isinstance(value, variables.TensorVariable)
    return next(tensors) if is_tensor else variables.ConstantVariable.create(value)


def list_changed(tx: Any) -> frozenset[Any]:
    """What the frame has changed so far, of all that existed before it."""
    effects = tx.output.side_effects
    stores = effects.store_attr_mutations.items()
    names = {(id(owner), name) for owner, values in stores if is_old(owner) for name in values}
    known = effects.id_to_variable.values()
    return frozenset(names | {id(v) for v in known if is_old(v) and effects.is_modified(v)})


def is_old(variable: Any) -> bool:
    return isinstance(variable.mutation_type, _EXISTING)


def _is_partly_guarded(variable: Any) -> bool:
    """Dynamo guards on the items of a container that it has read. Another size may read others."""
    if variable.source is None:
        return False
    if isinstance(variable, variables.BaseListVariable):
        return not all(
            item.is_realized() and (item.is_tensor() or isinstance(item, _NUMBERS))
            for item in variable.items
        )
    return isinstance(variable, _TABLES) or (
        isinstance(variable, variables.UserDefinedObjectVariable)
        and isinstance(variable.value, dict | list | set | tuple)
    )


def trace(tx: Any, given: Arguments, inline: Callable[[], Any]) -> tuple[Any, Lines]:
    """What the call returns, and the lines that it runs. After an error, the trace must restart."""
    output, fakes = tx.output, list(map(find_example, given.tensors))

    def read_state() -> Any:
        return Settings.read(), len(output.random_calls), [fake._version for fake in fakes]

    before, watch = read_state(), _Watch(output.side_effects)
    try:
        with (
            output.subtracer("aside", None) as inner,
            output.shape_env.suppress_guards(),
            watch.on(),
        ):
            returned = _unpack(inline())
    except (exc.Unsupported, exc.UserError, exc.ObservedException, exc.TorchRuntimeError) as error:
        raise UnrecordableError(str(error).partition("\n")[0]) from None
    output.shape_env.fake_tensor_cache.clear()  # Its entries would skip guards that are now due.
    if before != read_state() or not watch.is_pure(given):
        raise UnrecordableError("it has a side effect, or reads what may change")
    if any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in inner.graph.nodes):
        raise UnrecordableError("it has a higher-order operator")
    if any(isinstance(leaf, SymNodeVariable) for leaf in tree_leaves(returned)):
        raise UnrecordableError("it returns a size")
    return returned, watch.lines


class _Watch:
    """Notes the lines that Dynamo runs, and the values that they touch."""

    def __init__(self, effects: Any) -> None:
        self.lines: set[tuple[CodeType, Any]] = set()
        self._effects = effects
        self._touched: list[Any] = []
        self._owners: list[Any] = []  # Of the attributes and globals that the frame has stored.

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        step = InliningInstructionTranslator.step

        def note_step(tx: Any) -> Any:
            self._touched += tx.stack[-1:]
            if tx.instruction_pointer is not None:
                place = tx.instructions[tx.instruction_pointer].positions
                self.lines |= {(tx.f_code, place), (tx.f_code, place and place.lineno)}
            return step(tx)

        def note_owner(method: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
            self._owners.append(owner)
            return method(owner, *args, **kwargs)

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(InliningInstructionTranslator, "step", note_step))
            for name in ("load_attr", "store_attr"):
                noted = functools.partial(note_owner, getattr(self._effects, name))
                stack.enter_context(mock.patch.object(self._effects, name, noted))
            yield

    def is_pure(self, given: Arguments) -> bool:
        """A recording is made ahead of the frame, so it sees none of the frame's changes."""
        symbols = free_symbols(given.list_numbers())
        for variable in (each.realize() for each in self._touched):
            if isinstance(variable, _UNLIKE_PYTHON) or _is_partly_guarded(variable):
                return False
            if is_old(variable) and self._effects.is_modified(variable):
                return False
            is_number = isinstance(variable, SymNodeVariable)
            if is_number and not free_symbols(variable.sym_num) <= symbols:
                return False
        return not any(map(is_old, self._owners))
