"""What tools/gpu-check runs, most important first."""

import importlib.util
import itertools
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_LOAD = "from lowtide._toolchain import extension; extension.runtime()"

TESTS = [
    "operators",
    "gpu_kernels",
    "gpu_models",
    "gpu_executor",
    "autograd",
    "random",
    "memory",
    "streaming",
]
SANITIZERS = ["memcheck", "racecheck", "synccheck"]
# The GiB that each takes at full size: for its weights and their state, and for eager's step.
WORKLOADS = {
    "pythia": (4, 4),
    "resnet": (2, 24),
    "bert_classify": (3, 2),
    "bert_squad": (6, 8),
    "conformer": (2, 11),
    "bert_pretrain": (6, 22),
    "weight_heavy": (26, 5),
    "llama": (52, 26),
}
# The share of eager's step that each may take.
CONTENDERS = {"lowtide": 0.7, "eager": 1, "inductor": 1, "lowtide@lean": 0.3, "checkpoint": 0.5}
# The GiB that each of `bench.gpu.steps` takes.
PUBLISHED = {"decoder": 18, "mixture": 22, "diffusion": 4, "convnet": 10}
FIRST = [(w, c) for w in ("pythia", "resnet") for c in ("lowtide", "eager", "inductor")]


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str | Path]
    environment: dict[str, str] = field(default_factory=dict)
    gib: float = (
        math.inf
    )  # Of the GPU's memory. Timed steps that fit in it together start together.


@dataclass(frozen=True)
class Stage:
    steps: list[Step]
    is_timed: bool = False  # Its steps need the machine to themselves while they are timed.
    is_required: bool = False  # Nothing after it can run unless it passes.


def list_stages(device: str) -> list[Stage]:
    on_gpu, python = device == "cuda", sys.executable
    target = "cuda" if on_gpu else "host"
    pytest = [python, "-m", "pytest", "-q", "--tb=short", f"--target={target}"]
    spread = ["-n3"] if importlib.util.find_spec("xdist") else []
    files = {name: f"test/python/test_{name}.py" for name in TESTS}
    files = ({"cuda": "test/python/cuda"} if on_gpu else {}) | files
    files |= {"gpu_offload": "test/python/test_gpu_offload.py"} if on_gpu else {}
    tests = [Step(f"test {name}", [*pytest, *spread, file]) for name, file in files.items()]

    bandwidth: list[str | Path] = [python, "-m", "bench.speed.bandwidth", f"--device={device}"]
    # Without the caching allocator, each tensor is an allocation whose edges the sanitizer sees.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name", "kns=lowtide_"]
    sanitizers = [
        Step(f"sanitize {tool}", [*sanitizer, f"--tool={tool}", *bandwidth, "--small"], uncached)
        for tool in SANITIZERS
    ]
    if not on_gpu:
        sanitizers = [
            Step("sanitize checking-mode", [*bandwidth, "--small"], {"LOWTIDE_CHECK": "1"})
        ]

    def measure(workload: str, contender: str) -> Step:
        size = ["--full", "--steps=10"] if on_gpu else ["--steps=1"]
        lasting, step = WORKLOADS[workload]
        script = [python, "-m", "bench.memory.measure", f"--device={device}"]
        return Step(
            f"measure {workload} {contender}",
            [*script, *size, workload, contender],
            gib=lasting + CONTENDERS[contender] * step,
        )

    def agree(model: str) -> Step:
        case = f"test/python/test_gpu_models.py::test_float32[{model}]"
        return Step(f"agree {model}", [*pytest, case], gib=1)

    first = [agree("llama"), agree("resnet"), Step("bandwidth", bandwidth, gib=10)]
    if on_gpu:
        first.append(Step("link", [python, "-m", "bench.gpu.link"], gib=8))
    profiles = [
        Step(f"steps {model}", [python, "-m", "bench.gpu.steps", model, "--each"], gib=gib)
        for model, gib in (PUBLISHED.items() if on_gpu else ())
    ]
    later = [pair for pair in itertools.product(WORKLOADS, CONTENDERS) if pair not in FIRST]
    return [
        Stage([Step("extension", [python, "-c", _LOAD])], is_timed=True, is_required=True),
        Stage([Step("check", [python, "-m", "lowtide", "check", f"--device={device}"])]),
        Stage([*first, *itertools.starmap(measure, FIRST)], is_timed=True),
        Stage([*tests, *sanitizers]),
        Stage([*profiles, *itertools.starmap(measure, later)], is_timed=True),
    ]


def group(steps: list[Step], gib: float, most: int) -> list[list[Step]]:
    """Put each step in the first group where its memory fits, with at most `most` in a group."""
    groups: list[list[Step]] = []
    for step in steps:
        for members in groups:
            if len(members) < most and sum(each.gib for each in (*members, step)) <= gib:
                members.append(step)
                break
        else:
            groups.append([step])
    return groups
