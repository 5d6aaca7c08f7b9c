"""A graph file and a budget: all that it takes to make a plan again."""

import contextlib
import functools
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from lowtide import _compiler, _diagnosis
from lowtide._errors import BudgetError
from lowtide._report import Report, Setting


@dataclass(frozen=True)
class Source:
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
        with self.explaining():
            return Report.parse(json.loads(_compiler.run(self.text, [*flags, "--report=-"])))

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Give a `BudgetError` the means to explain itself, which takes another search."""
        try:
            yield
        except BudgetError as error:
            error._explain = self.at("min")._explain
            raise

    def _explain(self) -> str:
        return _diagnosis.as_text(_diagnosis.diagnose(self.report, Setting()))
