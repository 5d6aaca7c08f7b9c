"""What the GPU kernels of the full-size workloads ask of a GPU. It needs none.

    tools/run python -m bench.gpu.kernels [WORKLOAD ...] [--each]

Every kernel is assembled with `ptxas -v`. The exit status is 1 if any spills a register.

registers  the most that a thread of any kernel takes
occupancy  the share of a multiprocessor's warps that can be resident, averaged by bytes moved
moved      bytes asked of global memory over the least possible, each operand and result once. It
           counts a repeated pass again and a sector for each uncoalesced element, and no cache.
"""

import argparse
import csv
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import lowtide
from bench.harness.tables import Table
from bench.harness.workloads import WORKLOADS, check_names
from lowtide._toolchain.targets import find_libdevice

# For each architecture: a GPU of it, and the shared memory of a multiprocessor.
GPUS = {"sm_80": ("a100-80gb", 164 * 1024), "sm_90": ("h100", 228 * 1024)}
MAX_WARPS, MAX_BLOCKS, REGISTERS = 64, 32, 65536


@dataclass
class Kernel:
    name: str
    family: str
    registers: int
    spilled_bytes: int
    occupancy: float
    least_bytes: int  # Over all its launches.
    moved_bytes: int


def occupancy(threads: int, registers: int, shared: int, shared_limit: int) -> float:
    """Registers go to a warp in units of 256 from one of four banks. A block reserves 1 KiB."""
    warps, per_warp = threads // 32, -(-registers // 8) * 256
    by_registers = REGISTERS // 4 // per_warp * 4 // warps
    blocks = min(MAX_BLOCKS, MAX_WARPS // warps, by_registers, shared_limit // (shared + 1024))
    return blocks * warps / MAX_WARPS


def assemble(row: dict[str, str], folder: Path, architecture: str) -> Kernel:
    ptxas = shutil.which("ptxas", path=f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin")
    command = [ptxas or "ptxas", "-v", f"-arch={architecture}", f"{row['name']}.ptx"]
    log = subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)

    def total(pattern: str) -> int:
        return sum(map(int, re.findall(pattern, log)))

    registers, launches = total(r"Used (\d+) registers"), int(row["launches"])
    return Kernel(
        row["name"],
        row["family"],
        registers,
        total(r"(\d+) bytes (?:spill|stack)"),
        occupancy(
            int(row["threads"]), registers, total(r"(\d+) bytes smem"), GPUS[architecture][1]
        ),
        launches * int(row["least_bytes"]),
        launches * int(row["moved_bytes"]),
    )


def save_kernels(plan: lowtide.Plan, folder: Path) -> list[dict[str, str]]:
    """Write the PTX of each kernel, and return the compiler's table of them."""
    plan.save_mlir(folder / "graph.mlir")
    flags = [f"--budget={plan.budget}", f"--libdevice={find_libdevice() or ''}", "--save-kernels=."]
    subprocess.run(["lowtide-compile", "graph.mlir", *flags, "-o", "step"], cwd=folder, check=True)
    with (folder / "kernels.csv").open() as table:
        return list(csv.DictReader(table))


def compile_kernels(workload: str, architecture: str, budget: str, folder: Path) -> list[Kernel]:
    with torch.device("meta"):
        work = WORKLOADS[workload](True)
    plan = lowtide.plan(
        work.model.train(),
        kwargs=work.inputs,
        autocast=work.autocast,
        budget=budget,
        device=GPUS[architecture][0],
    )
    return [assemble(row, folder, architecture) for row in save_kernels(plan, folder)]


def summarize(label: str, architecture: str, kernels: Sequence[Kernel]) -> list[object]:
    moved = sum(kernel.moved_bytes for kernel in kernels)
    return [
        label,
        architecture,
        len(kernels),
        max(kernel.registers for kernel in kernels),
        sum(kernel.spilled_bytes for kernel in kernels),
        f"{sum(kernel.occupancy * kernel.moved_bytes for kernel in kernels) / max(moved, 1):.0%}",
        f"{moved / 2**30:.1f}",
        f"{moved / max(sum(kernel.least_bytes for kernel in kernels), 1):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--budget", default="auto")
    parser.add_argument("--architectures", nargs="+", default=list(GPUS), choices=GPUS)
    parser.add_argument("--each", action="store_true", help="add a row for each kernel")
    parser.add_argument("--keep", type=Path, help="a folder for the graph files and the PTX")
    args = parser.parse_args()
    check_names(parser, args.workloads)
    table = Table(
        "Workload", "GPU", "Kernels", "Registers", "Spilled", "Occupancy", "GiB moved", "Over least"
    )
    spills = False
    with tempfile.TemporaryDirectory() as scratch:
        for workload in args.workloads:
            for architecture in args.architectures:
                folder = Path(args.keep or scratch, f"{workload}-{architecture}")
                folder.mkdir(parents=True, exist_ok=True)
                kernels = compile_kernels(workload, architecture, args.budget, folder)
                table.add(*summarize(f"`{workload}`", architecture, kernels))
                for kernel in kernels if args.each else ():
                    table.add(
                        *summarize(f"{kernel.name} ({kernel.family})", architecture, [kernel])
                    )
                spills |= any(kernel.spilled_bytes for kernel in kernels)
    table.print()
    sys.exit(spills)


if __name__ == "__main__":
    main()
