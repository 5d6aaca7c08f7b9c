"""A graph file and a budget: all that it takes to make a plan again."""

import functools
import json
import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from lowtide._errors import BudgetError
from lowtide._explain import diagnosis
from lowtide._explain.report import Report, Setting
from lowtide._toolchain import compiler


@dataclass(frozen=True)
class Source:
    """A compressed graph file, with the budget that it was planned for."""

    compressed: bytes
    budget: str = "auto"

    @classmethod
    def of(cls, text: str) -> Self:
        return cls(zlib.compress(text.encode(errors="surrogateescape"), 1))

    @property
    def text(self) -> str:
        return zlib.decompress(self.compressed).decode(errors="surrogateescape")

    def save(self, path: Path) -> None:
        """The first line says how to make the same plan."""
        path.write_text(f"// lowtide-opt --tide-plan=budget={self.budget}\n{self.text}")

    def at(self, budget: str) -> Self:
        return replace(self, budget=budget)

    @functools.cached_property
    def report(self) -> Report:
        """A graph that is planned already has "" for its budget."""
        flags = [f"--budget={self.budget}"] if self.budget else []
        text = self.text
        try:
            found = json.loads(compiler.run(text, [*flags, "--report=-"]))
        except BudgetError as error:
            self.explained(error)
            raise
        return Report.parse(found | {"batch": _find_batch(text)})

    def explained(self, error: BudgetError) -> BudgetError:
        """The explanation takes another search, so it waits until it is read."""
        error._explain = self.at("min")._explain
        return error

    def _explain(self) -> str:
        return diagnosis.as_text(diagnosis.diagnose(self.report, Setting()))


def _find_batch(text: str) -> int | None:
    """The first dimension of the token ids, or else of the first input that is no weight."""
    trained = set(re.findall(r"tide\.gradient (\d+)", text))
    inputs = re.findall(r"tide\.input (\d+)[a-z ]*<\[(\w+), .*x(\w+)>", text)
    arguments = [(kind != "i64", size) for index, size, kind in inputs if index not in trained]
    size = min(arguments, key=lambda pair: pair[0], default=(0, ""))[1]
    return int(size) if size.isdigit() else None
