"""Follows what one of Dynamo's traces reads and changes."""

import dataclasses
import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from torch._dynamo import variables
from torch._dynamo.source import LocalSource, NNModuleSource
from torch._guards import ChainedSource, Source

from lowtide._torch import aside
from lowtide._torch.recording import Settings

LAYER = LocalSource("<layer>")
"""Stands for a layer in a source, which is Dynamo's word for the way to a Python value."""

# A call may add to these tables of Dynamo's, and still do no more than make nodes.
_HARMLESS = frozenset(
    """
    attr_mutation_kinds attr_source_cache cleanup_hooks guard_on_key_order id_to_variable
    input_source_to_sizes_strides input_source_to_var keepalive local_generators
    mutation_user_stacks nn_modules param_name_to_source store_attr_mutations traced_code
    tracked_fakes tracked_fakes_id_to_source variable_tracker_cache
    """.split()  # noqa: SIM905
)


class Watch:
    """Of one trace."""

    def __init__(self, output: Any) -> None:
        self.output, self.reads = output, set[Source]()
        self.touched: list[Any] = []  # Each variable that the traced code has had in hand.
        self._routes: dict[int, dict[Source, Any]] = defaultdict(dict)  # By the `id` of a value.
        self._changed: dict[Any, None] = {}  # What a layer may reach without being handed it.
        self.versions = Counter[Any]()  # Of lists, iterators and the like.
        self._looks = Counter[Any]()
        self._stored: dict[Any, Hashable] | None = {}
        self._values: dict[Source, Any] = {}
        self._scope = aside.find_scope(output)
        self.find_mover = functools.lru_cache(maxsize=1)(Mover)

    def note_route(self, source: Source, value: Any) -> None:
        self._routes[id(value)][source] = value

    def note_look(self, variable: Any) -> None:
        """At an attribute that the trace has stored."""
        self._looks[variable] += 1

    def count_looks(self, among: Iterable[Any]) -> int:
        return sum(self._looks[variable] for variable in among)

    def note_change(self, variable: Any, is_of_contents: bool) -> None:
        """Before it is made."""
        self.versions[variable] += is_of_contents
        self.note_look(variable)
        if aside.is_old(variable) or variable.is_tensor():
            self._changed[variable] = None
        if (self._stored and variable in self._stored) or variable in self._changed:
            self._stored = None

    def find_stored(self) -> dict[Any, Hashable]:
        """The state of all that the trace has changed, and of all that it has put there.

        An attribute that is set and then set back, as a context variable is, leaves that as it was.
        """

        def describe(variable: Any) -> Hashable:
            attributes = self.output.side_effects.store_attr_mutations.get(variable, {})
            values = tuple((name, identify(value)) for name, value in attributes.items())
            return self.versions[variable], values

        if self._stored is None:
            reached = aside.list_reached(self.output, list(self._changed))
            self._stored = {v: describe(v) for v in reached if v.is_realized() and identify(v) is v}
        return self._stored

    def is_private(self, value: Any, root: Source) -> bool:
        """Whether the trace has left `value` as it was, and has come to it only through `root`."""
        variable = self.output.side_effects.id_to_variable.get(id(value))
        routes = self._routes.get(id(value), ())
        return variable not in self._changed and all(is_within(way, root) for way in routes)

    def find_value(self, source: Source) -> Any:
        return source.get_value(self._scope, {}, self._values)

    def describe_state(self, tx: Any) -> Hashable:
        """What a trace depends on, other than Python's values."""
        frames = aside.list_frames(tx)
        blocks = (block.with_context for frame in frames for block in frame.block_stack)
        contexts = [block for block in blocks if block is not None]
        contexts += tx.symbolic_torch_function_state.mode_stack
        return Settings.read(), self.output.current_tracer, tuple(contexts)

    def locate(self, tx: Any) -> Hashable:
        return tuple((frame.f_code, frame.instruction_pointer) for frame in aside.list_frames(tx))

    def measure_tables(self) -> dict[str, int]:
        """Dynamo notes hooks, Python's random numbers and the like apart from its graph."""
        output = self.output
        tables = vars(output) | vars(output.side_effects)
        tables |= {
            "logs": output.root_tx.debug_locals,
            "values": output.root_tracer.real_value_cache,
        }
        return {
            name: len(table)
            for name, table in tables.items()
            if isinstance(table, list | dict | set) and name not in _HARMLESS
        }


def identify(variable: Any) -> Any:
    """A constant by its value, and any other variable by itself."""
    variable = variable.unwrap()
    if issubclass(type(variable), variables.ConstantVariable):
        return type(variable.value), repr(variable.value)
    return variable


def find_root(variable: Any) -> Source:
    """Its source, without the wrappers that mark a module as one."""
    source = variable.source
    while isinstance(source, NNModuleSource):
        source = source.base
    return source  # type: ignore[no-any-return]


def is_within(source: Source, root: Source) -> bool:
    mark = hash(root)  # Sources keep their hashes, and take long to compare.
    while hash(source) != mark or source != root:
        if not isinstance(source, ChainedSource):
            return False
        source = source.base
    return True


@functools.cache
def _list_fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]


class Mover:
    """Turns the sources within one root into those within another."""

    def __init__(self, old: Source, new: Source) -> None:
        self._moved: dict[Source, Source | None] = {old: new}  # None for one that stays.

    def __call__(self, source: Any) -> Any:
        if not isinstance(source, Source):
            return source
        if source not in self._moved:
            kind: Any = type(source)
            old = [getattr(source, name) for name in _list_fields(kind)]
            new = list(map(self, old))
            self._moved[source] = None if all(map(operator.is_, old, new)) else kind(*new)
        return self._moved[source] or source

    def move_check(self, check: Any) -> Any:
        """A guard's check may name a second source."""
        if not isinstance(check, functools.partial):
            return check
        keywords = {name: self(value) for name, value in check.keywords.items()}
        return functools.partial(check.func, *map(self, check.args), **keywords)
