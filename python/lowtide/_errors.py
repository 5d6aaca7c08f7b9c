"""What Lowtide raises and warns of."""


class BudgetError(RuntimeError):
    """No plan fits the budget. `smallest_bytes` is the least budget that one does fit."""

    def __init__(self, budget_bytes: int, smallest_bytes: int) -> None:
        super().__init__(budget_bytes, smallest_bytes)
        self.budget_bytes = budget_bytes
        self.smallest_bytes = smallest_bytes

    def __str__(self) -> str:
        return (
            f"a budget of {_describe(self.budget_bytes)} cannot be met; "
            f"the smallest that can is {_describe(self.smallest_bytes)}"
        )


class UnplannedWarning(UserWarning):
    """A graph runs as eager PyTorch would run it, with no plan and no budget."""


class UnplannableError(Exception):
    """Why a graph must run unplanned. It never reaches the user as an error."""


def _describe(size: int) -> str:
    return f"{size} bytes ({size / 2**20:.1f} MiB)"
