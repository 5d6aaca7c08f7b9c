"""The ways to run one job, side by side: eager PyTorch, TRL, and Lowtide's budgets."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from lowtide._errors import BudgetError
from lowtide._explain import diagnosis
from lowtide._explain.plan import Plan
from lowtide._fit import hub
from lowtide._fit.recipe import Recipe
from lowtide._run.account.calls import FORWARD_SHARE

_WORTH_A_SIZE = 0.02  # Of a step's time.


class Row(NamedTuple):
    """One way to run a job."""

    name: str
    total_bytes: int
    seconds: float
    fits: bool


def compare(recipe: Recipe, plan: Plan) -> list[Row]:
    rows = list(_list_eager(recipe, plan))
    for budget in dict.fromkeys((recipe.options.budget, "auto", "lean", "min")):
        rows.append(_describe(f"Lowtide, {budget}", recipe.question.answer(budget)))
    return rows


def compare_under_trl(recipe: Recipe, report: Callable[[str], None]) -> list[Row]:
    """For a job that is not TRL's already, if TRL can train its model."""
    if recipe.is_trl or not recipe.model.generates_text:
        return []
    report("tracing and planning the step of TRL")
    recipe = recipe.as_trl()
    plan = recipe.question.answer("lean")
    return [list(_list_eager(recipe, plan))[-1], _describe("TRL and lowtide.attach", plan)]


def price_checkpoints(recipe: Recipe, plan: Plan) -> float:
    """The share of time that `auto` adds to `plan` to stay below those, or 0 if it is small."""
    if not (layers := hub.find_layers(recipe.module)):
        return 0
    peak = recipe.question.graphs.predict_eager(layers)
    try:
        lower = recipe.question.answer(str(peak + plan.library_bytes))
    except BudgetError:
        lower = recipe.question.answer("min")
    slowdown = lower.seconds / plan.seconds - 1
    return slowdown if slowdown > _WORTH_A_SIZE else 0


def _describe(name: str, plan: Plan) -> Row:
    return Row(name, plan.total_bytes, plan.seconds, plan.fits)


def _list_eager(recipe: Recipe, plan: Plan) -> Iterator[Row]:
    """Without checkpoints, and with one on each layer if the model has layers."""
    graphs, layers = recipe.question.graphs, hub.find_layers(recipe.module)
    names = ["Eager", "Eager, a checkpoint on each layer"]
    if recipe.is_trl:
        names = ["TRL without checkpoints", "TRL with its defaults"][0 if layers else 1 :]
    for name, checkpointed in zip(names, [set(), layers] if layers else [layers], strict=False):
        peak = graphs.predict_eager(checkpointed, recipe.head_bytes)
        total = diagnosis.count_eager_total(plan._require_source().report, plan._setting, peak)
        seconds = plan.eager_seconds + (
            FORWARD_SHARE * graphs.trained_seconds if checkpointed else 0
        )
        yield Row(name, total, seconds, total + plan.reserve_bytes <= plan.capacity_bytes)
