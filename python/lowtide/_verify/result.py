"""What `lowtide.verify` returns."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lowtide._errors import describe_bytes
from lowtide._explain.plan import Plan

_MOST_ROWS = 8


class Difference(NamedTuple):
    """How far one tensor is from eager's. Each figure is a share of that tensor's norm."""

    error: float
    rounding: float
    """How far eager's own result moves when each weight is off by one rounding."""
    limit: float
    """The largest `error` that counts as rounding."""

    @property
    def agrees(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True, repr=False)
class Verification:
    """One batch in eager and under Lowtide's plans. It prints as a table."""

    loss: Difference
    gradients: dict[str, Difference]
    buffers: dict[str, Difference]
    """Those that the step changes, such as a batch norm's statistics."""
    peak_bytes: int
    eager_peak_bytes: int
    seconds: float
    eager_seconds: float
    plans: list[Plan] = field(default_factory=list)

    @property
    def agrees(self) -> bool:
        return all(difference.agrees for _, difference in self.list_differences())

    def __bool__(self) -> bool:
        return self.agrees

    @property
    def is_planned(self) -> bool:
        """If not, some of the step ran in eager both times."""
        return bool(self.plans) and all(plan.unplanned_reason is None for plan in self.plans)

    def list_differences(self) -> list[tuple[str, Difference]]:
        """All of them by name, from the nearest to its limit or the furthest beyond it."""
        named = [("loss", self.loss), *self.gradients.items(), *self.buffers.items()]
        return sorted(named, key=lambda pair: -pair[1].error / pair[1].limit)

    def __repr__(self) -> str:
        found = self.list_differences()
        wrong = sum(not difference.agrees for _, difference in found)
        lines = [
            f"Lowtide differs from eager in {wrong} of {len(found)} results."
            if wrong
            else f"Lowtide agrees with eager in all {len(found)} results."
        ]
        if not self.is_planned:
            reasons = (plan.unplanned_reason for plan in self.plans)
            reason = next(filter(None, reasons), "PyTorch traced no graph")
            lines.append(f"Some or all of the step ran unplanned: {reason}.")
        shown = [
            ("".join(c if c.isprintable() else "?" for c in n), d) for n, d in found[:_MOST_ROWS]
        ]
        width = max(len(name) for name, _ in shown) + 2

        def row(*cells: str) -> str:
            return f"  {cells[0]:<{max(width, 8)}}{cells[1]:>12}{cells[2]:>18}{''.join(cells[3:])}"

        lines += ["", row("", "Eager", "Lowtide")]
        lines.append(row("Peak", *map(describe_bytes, (self.eager_peak_bytes, self.peak_bytes))))
        lines.append(row("Time", *(f"{s:.3g} s" for s in (self.eager_seconds, self.seconds))))
        lines += ["", row("", "Error", "Eager's rounding")]
        for name, each in shown:
            flag = "" if each.agrees else "  differs"
            lines.append(row(name, f"{each.error:.1e}", f"{each.rounding:.1e}", flag))
        if len(found) > _MOST_ROWS:
            lines.append(f"  and {len(found) - _MOST_ROWS} more, none of them worse")
        return "\n".join(lines)
