"""The `lowtide` command."""

import argparse
import atexit
import importlib
import json
import os
import re
import sys
from pathlib import Path
from typing import NoReturn

import lowtide
from lowtide import _native
from lowtide._budgets import parse_budget, parse_size
from lowtide._errors import BudgetError, CompilerError, naming_extra
from lowtide._explain import diagnosis, page
from lowtide._explain.report import Setting
from lowtide._explain.source import Source
from lowtide._toolchain import compiler, gpus

# These need PyTorch, so each is imported only when it is asked for.
_COMMANDS = {
    "fit": ("lowtide._fit.command", "say whether a model will train on a GPU"),
    "check": ("lowtide._verify.command", "compare Lowtide with eager on this GPU"),
}


def run() -> NoReturn:
    """Leaves without freeing each object, which takes seconds for the traces of a large model."""
    statuses: list[int] = []

    @atexit.register  # Before PyTorch is imported, and so it runs after all of PyTorch's own.
    def leave() -> None:
        for status in statuses:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(status)

    statuses.append(main())
    sys.exit(statuses[0])


def main() -> int:
    parser = argparse.ArgumentParser(prog="lowtide", description="Plans the memory of training.")
    parser.add_argument("--version", action="version", version=f"lowtide {lowtide.__version__}")
    commands = parser.add_subparsers(required=True, dest="command")
    explain = commands.add_parser("explain", help="say what a step holds at its peak, and why")
    explain.add_argument("graph", type=Path, help="a file from Plan.save_mlir or save_graphs")
    explain.add_argument("--budget", help="by default, the one that the file was saved with")
    explain.add_argument("--json", action="store_true", help="print JSON instead of a table")
    explain.add_argument("--html", type=Path, metavar="FILE", help="also write a page of charts")
    for name, (home, text) in _COMMANDS.items():
        own = commands.add_parser(name, help=text)
        if sys.argv[1:2] == [name]:
            try:
                with naming_extra("torch"):
                    importlib.import_module("lowtide._backend")
            except ModuleNotFoundError as error:
                parser.exit(2, f"lowtide: {error}\n")
            (command := importlib.import_module(home)).add_arguments(own)
    args = parser.parse_args()
    if args.command != "explain":
        try:
            return int(command.run(args))
        except KeyboardInterrupt:
            return 130
        except Exception as error:  # Status 1 is an answer, so no error may end with it.
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            parser.exit(2, f"lowtide: {kind}{error}\n")
    try:
        print(_explain(args), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except CompilerError as error:
        blame = "a fault of Lowtide's: " if error.outcome == "fault" else ""
        reason = blame + error.diagnostic
        parser.exit(1, f"lowtide: {reason.replace('<stdin>', str(args.graph))}\n")
    except OSError as error:
        parser.exit(
            1,
            f"lowtide: {error.filename}: {error.strerror}\n"
            if error.filename
            else f"lowtide: {error}\n",
        )
    except (BudgetError, ValueError, RuntimeError) as error:
        parser.exit(1, f"lowtide: {error}\n")
    return 0


def _explain(args: argparse.Namespace) -> str:
    text = compiler.read_text(args.graph)
    if args.html and args.html.exists() and args.html.samefile(args.graph):
        raise ValueError(f"--html would overwrite the graph file {args.graph}")
    saved = re.match(r"// lowtide-opt --tide-plan=budget=(\w+)", text)
    budget = args.budget or (saved[1] if saved else "")
    if budget:
        size = parse_size(budget := parse_budget(budget))
        budget = budget if size is None else str(size)
    report = Source.of(text).at(budget).report
    on_gpu = report.device != "host"
    setting = Setting(gpus.named_gpu(report.device).memory_bytes if on_gpu else None)
    if args.html:
        args.html.write_text(page.render_page(report, setting), encoding="utf-8")
    found = diagnosis.diagnose(report, setting)
    return json.dumps(found, indent=2) if args.json else diagnosis.as_text(found)


def run_compiler() -> None:
    """`lowtide-compile` lies inside the package, where the backend can find it."""
    os.execv(_native.find("lowtide-compile"), ["lowtide-compile", *sys.argv[1:]])
