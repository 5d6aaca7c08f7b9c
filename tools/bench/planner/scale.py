"""Time `lowtide-opt --tide-plan` on large graphs, made by repeating the graph of a real layer.

An operator is a library call or a pointwise or reduction op. Views are not counted. An arena's
waste is how far the most that its segments hold exceeds the most that its buffers need at one time.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

import lowtide
from bench.harness.tables import Table

BATCH, LENGTH, WIDTH, HEADS = 4, 96, 256, 8
ALIGNMENT = 256
OPERATOR = re.compile(r"= (?:linalg\.generic|tide\.call|tide\.pad) ")
VALUE = re.compile(r"%\d+")
ALL_BUT_SCHEDULER = """recompute-fusible fuse stage-backward assign-buffers insert-releases
assign-offsets verify-plan"""
# A process's peak starts at its parent's size, so the parent must be one without PyTorch.
METER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(status, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


class TransformerLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        grow, shrink = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(nn.LayerNorm(WIDTH), grow, nn.GELU(), shrink)
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(0.1)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = self.dropout((q @ k.mT * q.shape[-1] ** -0.5 + mask).softmax(-1))
        x = x + self.dropout(self.merge((weights @ v).transpose(1, 2).flatten(2)))
        result: Tensor = x + self.dropout(self.feed_forward(x))
        return result


class ResidualBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64))
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.second(torch.relu(self.first(x))))


class RecurrentCell(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gates, self.candidate = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, state: Tensor, drive: Tensor) -> Tensor:
        reset, update = self.gates(state).sigmoid().chunk(2, -1)
        return torch.lerp(torch.tanh(self.candidate(reset * state) + drive), state, update)


@dataclass
class Model:
    build: Callable[[], nn.Module]
    carried: tuple[int, ...]  # the shape of what each layer passes to the next
    common: tuple[int, ...] | None = None  # that of an input that every layer reads
    shares_weights: bool = False


MODELS = {
    "transformer": Model(TransformerLayer, (BATCH, LENGTH, WIDTH), (BATCH, 1, LENGTH, LENGTH)),
    "resnet": Model(ResidualBlock, (BATCH, 64, 28, 28)),
    "recurrent": Model(RecurrentCell, (LENGTH, WIDTH), (1, WIDTH), shares_weights=True),
}


def trace(model: Model, path: Path) -> str:
    x = torch.randn(model.carried)
    if x.dim() == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    common = [torch.randn(model.common)] if model.common else []
    torch.compile(model.build(), backend="lowtide")(x.requires_grad_(), *common)
    lowtide.plans()[-1].save_mlir(path)
    return path.read_text()


@dataclass
class Layer:
    """The graph file of one layer, in parts. Values go by their names."""

    header: str
    footer: str
    inputs: dict[str, str] = field(default_factory=dict)  # what follows the index
    gradients: dict[str, str] = field(default_factory=dict)  # by input
    forward: str = ""
    backward: str = ""
    output: str = ""
    tangent: str = ""

    @staticmethod
    def parse(graph: str) -> "Layer":
        header, rest = graph[graph.index("tide.graph") :].split("\n", 1)
        body, footer = rest.split("\n}", 1)
        layer, names = Layer(header + "\n", "}" + footer), {}
        for line in (body + "\n").splitlines(keepends=True):
            if match := re.match(r"  (%\d+) = tide\.input (\d+) (.*)", line):
                names[match[2]], layer.inputs[match[1]] = match[1], match[3]
            elif match := re.match(r"  tide\.gradient (\d+) is (%\d+)", line):
                layer.gradients[names[match[1]]] = match[2]
            elif match := re.match(r"  tide\.end_forward (%\d+) :", line):
                layer.output = match[1]
            elif match := re.match(r"  (%\d+) = tide\.tangent 0 (.*)", line):
                layer.tangent, layer.inputs[match[1]] = match[1], match[2]
            elif layer.output:
                layer.backward += line
            else:
                layer.forward += line
        return layer

    def type_of(self, value: str) -> str:
        return self.inputs[value].split(" : ")[1].split()[0]

    def find_input(self, shape: tuple[int, ...]) -> str:
        return next(value for value, text in self.inputs.items() if f"<{list(shape)}" in text)

    def add(self, result: str, left: str, right: str, like: str) -> str:
        """Return the ops that add two gradients of the input `like`."""
        kind, layout = self.type_of(like), self.inputs[like].split(" : ")[0].partition("<")[2]
        dims = [f"d{dim}" for dim in range(kind.count("x"))]
        identity = "affine_map<({0}) -> ({0})>".format(", ".join(dims))
        parallel = ", ".join('"parallel"' for _ in dims)
        return f"""  {result}_out = tide.empty <{layout} : {kind}
  {result} = linalg.generic {{indexing_maps = [{identity}, {identity}, {identity}],
      iterator_types = [{parallel}]}}
      ins({left}, {right} : {kind}, {kind}) outs({result}_out : {kind}) {{
  ^bb0(%a: f32, %b: f32, %out: f32):
    %sum = arith.addf %a, %b : f32
    linalg.yield %sum : f32
  }} -> {kind}
"""


def repeat(layer: Layer, model: Model, depth: int) -> Iterator[str]:
    """Yield the graph file of `depth` layers in a row."""
    carried = layer.find_input(model.carried)
    inputs = [value for value in layer.inputs if value != layer.tangent]
    shared = set(inputs) - {carried} if model.shares_weights else set()
    shared |= {layer.find_input(model.common)} if model.common else set()

    def name(value: str, level: int) -> str:
        if value == carried and level > 0:
            return name(layer.output, level - 1)
        if value == layer.tangent and level < depth - 1:
            return name(layer.gradients[carried], level + 1)
        return f"%l{0 if value in shared else level}_{value[1:]}"

    streams = len(set(re.findall(r"tide\.random (\d+)", layer.forward)))

    def copy(text: str, level: int) -> str:
        text = re.sub(r"(?<=tide\.random )\d+", lambda m: str(int(m[0]) + level * streams), text)
        return VALUE.sub(lambda match: name(match[0], level), text)

    yield re.sub(
        r"(eager_\w+ = (?:#tide\.size<)?)(\d+)",
        lambda m: f"{m[1]}{int(m[2]) * depth}",
        layer.header,
    )
    indices: dict[tuple[str, int], int] = {}
    for level in range(depth):
        for value in inputs:
            if level == 0 or not (value == carried or value in shared):
                index = indices[value, level] = len(indices)
                yield f"  {name(value, level)} = tide.input {index} {layer.inputs[value]}\n"
    yield from (copy(layer.forward, level) for level in range(depth))
    yield f"  tide.end_forward {name(layer.output, depth - 1)} : {layer.type_of(carried)}\n"
    yield f"  {name(layer.tangent, depth - 1)} = tide.tangent 0 {layer.inputs[layer.tangent]}\n"
    sums: dict[str, str] = {}
    for level in reversed(range(depth)):
        yield copy(layer.backward, level)
        for value, gradient in layer.gradients.items():
            total = name(gradient, level)
            if value in sums:
                yield layer.add(f"{total}_sum", sums[value], total, value)
                total += "_sum"
            if value in shared:
                sums[value] = total
            if (value, level) in indices:
                index = indices[value, level]
                yield f"  tide.gradient {index} is {total} : {layer.type_of(value)}\n"
    yield layer.footer


def describe_arena(plan: Path) -> list[str]:
    """Return the cells for the number of segments and the waste. Sizes must be static."""
    sizes: dict[str, tuple[str, int]] = {}
    held, most, segments = Counter[str](), Counter[str](), 0
    with plan.open() as file:
        for line in file:
            if match := re.match(r" *(%\d+) = tide\.(segment|slot) (?:.* <)?(\d+)", line):
                kind, size = sizes[match[1]] = match[2], -(-int(match[3]) // ALIGNMENT) * ALIGNMENT
                held[kind] += size
                most[kind] = max(most[kind], held[kind])
                segments += kind == "segment"
            elif (match := re.match(r" *tide\.release (%\d+)", line)) and match[1] in sizes:
                kind, size = sizes.pop(match[1])
                held[kind] -= size
    return [f"{segments:,}", f"{(most['segment'] - most['slot']) / max(most['slot'], 1):.2%}"]


def measure(graph: Path, budget: str, output: Path) -> list[str]:
    """Return the cells for the arena, the elapsed and the CPU seconds, and the most memory held."""
    passes = [f"--tide-plan=budget={budget}"]
    if budget == "none":
        passes = [f"--tide-{name}" for name in ALL_BUT_SCHEDULER.split()]
    command = ["lowtide-opt", str(graph), *passes, "-o", str(output)]
    report = subprocess.check_output([sys.executable, "-c", METER, *command], text=True)
    status, elapsed, seconds, kib = map(float, report.split())
    arena = describe_arena(output) if status == 0 else ["failed", ""]
    return [*arena, f"{elapsed:.1f}", f"{seconds:.1f}", f"{kib / 1024:,.0f}"]


def generate(names: list[str], operators: list[int], folder: Path) -> Iterator[Path]:
    for name in names:
        model = MODELS[name]
        layer = Layer.parse(trace(model, folder / f"{name}-layer.mlir"))
        one, two = (len(OPERATOR.findall("".join(repeat(layer, model, n)))) for n in (1, 2))
        for wanted in operators:
            graph = folder / f"{name}-{wanted}.mlir"
            with graph.open("w") as file:
                file.writelines(repeat(layer, model, 1 + max(0, -((one - wanted) // (two - one)))))
            yield graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", type=Path, help="graph files to plan instead")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--operators", nargs="+", type=int, default=[10_000, 100_000])
    parser.add_argument(
        "--budgets", nargs="*", default=["auto", "min"], help="`none` leaves out the scheduler"
    )
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the graph files")
    args = parser.parse_args()
    if args.keep and not args.keep.is_dir():
        parser.error(f"{args.keep} is not a folder")
    for graph in args.graphs:
        if not graph.is_file():
            parser.error(f"{graph} is not a file")

    table = Table("Graph", "Operators", "Budget", "Segments", "Waste", "Seconds", "CPU s", "MiB")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        for graph in args.graphs or generate(args.models, args.operators, folder):
            operators = len(OPERATOR.findall(graph.read_text()))
            for budget in args.budgets:
                cells = measure(graph, budget, Path(scratch, "plan.mlir"))
                table.add(graph.stem, f"{operators:,}", budget, *cells)
    table.print()


if __name__ == "__main__":
    main()
