"""Spells the rule of a library call: all that the compiler's passes may know of its meaning."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from lowtide._emit import mlir
from lowtide._emit.arguments import spell_argument
from lowtide._ir.graph import Excess, Node, Tensor
from lowtide._ir.sizes import Size, spell
from lowtide._ops import contracts, convolution, embeddings, forms, groups, indexed, operators
from lowtide._ops.loops import (
    Loop,
    describe_piece,
    find_index_loops,
    find_loops,
    find_piece_loop,
    narrowed,
)
from lowtide._ops.strips import Rows, Strip, find_strips

_GEOMETRY = "stride", "padding", "dilation"
_SCRATCH_BYTES = 2**20


def spell_rule(
    node: Node,
    facts: operators.Facts,
    tensors: list[Tensor],
    *,
    is_repeatable: bool,
    is_in_forward: bool,
    faulty: Collection[str] = (),
) -> str:
    """`tensors` are its distinct operands and then its results."""
    parts = [spell_kind(facts)]
    factors = (
        list(_list_factors(node, facts, tensors, is_in_forward, faulty)) if is_repeatable else []
    )
    if factors:
        parts.append(f"factors [{', '.join(factors)}]")
    # A tensor in two roles is one operand, and the call is not linear in that.
    linear = [g for g in operators.list_linear(node) if sum(t in g for t in node.inputs) == len(g)]
    if linear:
        parts.append(f"linear [{', '.join(_spell_list(map(tensors.index, g)) for g in linear)}]")
    if factors and (dense := contracts.list_dense_operands(node)):
        parts.append(f"dense {_spell_list(map(tensors.index, dense))}")
    is_plain = is_repeatable and len(tensors) == len(node.inputs) + 1 and not node.touches_host
    if is_plain and facts.adding and factors:
        parts.append(f'adding "{facts.adding}"')
    elif is_plain and (more := embeddings.count_workspace(node)):
        parts.append(f'adding "{embeddings.ADDING}" workspace <{spell(more)}>')
    if role := convolution.find_role(node):
        geometry = (f"{key} <{mlir.sizes(node.argument(key))}>" for key in _GEOMETRY)
        timed = f" unfolded <{node.unfolded_flops}>" if node.unfolded_flops else ""
        parts.append(
            f"window <{role} {' '.join(geometry)} groups {node.argument('groups')}{timed}>"
        )
    if (places := indexed.find_places(node)) and len(tensors) == len(node.inputs) + 1:
        by = [tensors.index(index) for index in places.indices]
        parts.append(f"indexed <{places.role} {by} from {places.first}>")
    if stack := groups.describe(node):
        remote = f'remote = "{stack.remote}", workspace = <{spell(stack.workspace)}>'
        parts.append(f"groups <count = {stack.size}, {remote}>")
    others = (_spell_form(kind, form, is_repeatable, is_in_forward) for kind, form in node.forms)
    parts += [f"forms [{', '.join(others)}]"] if node.forms else []
    return f"<{' '.join(parts)}>"


def _spell_form(kind: str, node: Node, is_repeatable: bool, is_in_forward: bool) -> str:
    facts, tensors = operators.describe(node), [*dict.fromkeys(node.inputs), *node.outputs]
    layouts = ", ".join(mlir.layout(replace(tensor, offset=0)) for tensor in tensors)
    rule = spell_rule(
        node, facts, tensors, is_repeatable=is_repeatable, is_in_forward=is_in_forward
    )
    costs = f"flops <{spell(facts.flops)}> workspace <{spell(facts.workspace)}>"
    return f"<{kind} [{layouts}] {costs} rule {rule}>"


def spell_kind(facts: operators.Facts) -> str:
    traits = "|".join(facts.traits)
    return f'{facts.kind} with "{traits}"' if traits else facts.kind


def _list_factors(
    node: Node,
    facts: operators.Facts,
    tensors: list[Tensor],
    is_in_forward: bool,
    faulty: Collection[str],
) -> Iterator[str]:
    """Forward never sums a product over tiles. Each part would be rounded, so the outputs would
    depend on the plan, and so on whether gradients are wanted.
    """

    def spell_dims(loop: Loop) -> str:
        return f"[{', '.join(str(loop.get(tensor, -1)) for tensor in tensors)}]"

    for index, loop in enumerate(find_loops(node)):
        sums = any(result not in loop for result in node.outputs)
        if forms.name_loop(index) in faulty or (
            sums and is_in_forward and operators.is_product(node)
        ):
            continue
        least = operators.describe(narrowed(node, loop)).workspace if facts.workspace != 0 else None
        fixed = "" if least is None else f" fixed <{spell(least)}>"
        yield f"<{'reduced' if sums else 'parallel'} {spell_dims(loop)}{fixed}>"
    for loop in find_index_loops(node):
        kind = "parallel" if node.outputs[0] in loop else "reduced"
        kind = "carried" if node.op in indexed.SCATTERS else kind
        yield f"<{kind} {spell_dims(loop)} fixed <{spell(_estimate_fixed(node, loop))}>>"
    for strip in find_strips(node):
        loop = dict.fromkeys(strip.rows, strip.dim)
        fixed = spell(_estimate_fixed(node, loop, dict(node.excess.of_strips).get(strip.dim)))
        yield f"<sliding {spell_dims(loop)} fixed <{fixed}> slide {_spell_slide(strip, tensors)}>"
    if forms.PIECES not in faulty and (queries := find_piece_loop(node)):
        rest, piece = narrowed(node, queries), describe_piece(node)
        least = operators.describe(rest).workspace + describe_piece(rest).extra_workspace
        adding = f', adding = "{piece.adding}"' if piece.adding else ""
        yield (
            f"<window {spell_dims(queries)} fixed <{spell(least)}> "
            f'piece <callee = "{piece.callee}", '
            f"flops = <{spell(piece.flops)}>, "
            f"workspace = <{spell(facts.workspace + piece.extra_workspace)}>, "
            f"rounds = {str(piece.rounds).lower()}{adding}>>"
        )


def _estimate_fixed(node: Node, loop: Loop, measured: int | None = None) -> Size:
    """The workspace that no piece is without. Unless that has been `measured` along this loop,
    what a trial found is taken to shrink, down to two copies of what stays whole.
    """
    whole = sum(t.nbytes for t in (*node.inputs, *node.outputs) if t not in loop)
    found = node.excess.fixed + node.excess.scaled
    kept = min(found, 2 * whole + _SCRATCH_BYTES) if isinstance(whole, int) else found
    kept = kept if measured is None else measured
    return operators.describe(replace(narrowed(node, loop), excess=Excess(kept))).workspace


def _spell_slide(strip: Strip, tensors: list[Tensor]) -> str:
    rows = ", ".join(str(list(strip.rows.get(tensor, Rows(0)))) for tensor in tensors)
    arguments = spell_argument(strip.args, {tensor: i for i, tensor in enumerate(tensors)})
    return (
        f'<rows [{rows}] callee "{strip.callee}" arguments {arguments} '
        f"placed {str(strip.is_placed).lower()} workspace <{spell(strip.workspace)}>"
        f"{f' least {strip.least}' if strip.least else ''}>"
    )


def _spell_list(numbers: Iterable[int]) -> str:
    return str(list(dict.fromkeys(numbers)))
