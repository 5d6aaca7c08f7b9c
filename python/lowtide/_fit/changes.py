"""Finds the smallest changes that make a job fit. Each is checked by a plan."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lowtide._errors import BudgetError, UnplannableError
from lowtide._explain.names import spell_budget
from lowtide._explain.plan import Plan
from lowtide._fit.recipe import Recipe

_MOST_CHANGES = 3
_AMPLE_HOST = 2**42
_USUAL_RANK = 16


class Change(NamedTuple):
    """The flags to add, and the plan that they give."""

    flags: str
    plan: Plan


def find_changes(recipe: Recipe, report: Callable[[str], None]) -> list[Change]:
    """One that includes an earlier one that fits is left out."""
    found: list[Change] = []
    fitting: list[set[str]] = []
    for flags, changed in _list_candidates(recipe, report):
        if any(earlier <= set(flags) for earlier in fitting):
            continue
        report(f"trying {' '.join(flag or '--host-budget' for flag in flags)}")
        try:
            plan = changed.question.answer("auto") if changed.question.may_fit() else None
        except (BudgetError, UnplannableError, ValueError):
            continue
        if plan and plan.fits:
            fitting.append(set(flags))
            host = (
                [f"--host-budget {spell_budget(plan.host_bytes)[1:-1]}"] if plan.host_bytes else []
            )
            found.append(Change(" ".join(filter(None, (*flags, *host))), plan))
            if len(found) == _MOST_CHANGES:
                break
    return found


def _list_candidates(
    recipe: Recipe, report: Callable[[str], None]
) -> Iterator[tuple[list[str], Recipe]]:
    """Those that leave the training as it is come first. An empty flag is for the host's budget."""
    if recipe.batch > 1:
        calls = recipe.batch * recipe.accumulate
        yield ["--batch 1", f"--accumulate {calls}"], replace(recipe, batch=1, accumulate=calls)
    if not recipe.question.train_step and not recipe.lora:
        yield ["--train-step"], replace(recipe, train_step=True)
    if recipe.question.target.gpu and not recipe.parallel:
        roomy = recipe.with_host_budget(_AMPLE_HOST)
        yield [""], roomy
        for kinds in (["optimizer"], ["optimizer", "weights"]):
            if not recipe.offload.issuperset(kinds):
                flags = [f"--offload {kind}" for kind in kinds]
                yield [*flags, ""], replace(roomy, offload=frozenset(kinds))
    if recipe.optimizer == "adamw" and not recipe.lora:
        small = replace(recipe, optimizer="adamw-8bit")
        yield ["--optimizer adamw-8bit"], small
        yield ["--optimizer adamw-8bit", "--train-step"], replace(small, train_step=True)
    adapted = [] if recipe.lora else [f"--lora {_USUAL_RANK}"]
    lora = replace(recipe, lora=recipe.lora or _USUAL_RANK)
    if adapted:
        yield adapted, lora
    if not recipe.is_packed:
        yield [*adapted, "--quantize nf4"], replace(lora, quantize="nf4")
    if recipe.model.unit and recipe.question.may_fit():
        longest = recipe.find_longest(recipe.length, lambda n: report(f"trying --length {n}"))
        if longest:
            yield [f"--length {longest}"], replace(recipe, length=longest)
