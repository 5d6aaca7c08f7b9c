"""What tools/gpu-check runs, most important first."""

import importlib.machinery
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BENCH, BIN = ROOT / "tools" / "bench", ROOT / "build" / "bin"

TESTS = ["gpu_kernels", "gpu_models", "gpu_executor", "autograd", "operators", "random", "memory"]
SANITIZERS = ["memcheck", "racecheck", "synccheck"]
WORKLOADS = [
    "bert_classify",
    "pythia",
    "bert_squad",
    "conformer",
    "bert_pretrain",
    "resnet",
    "weight_heavy",
    "llama",
]
CONTENDERS = ["lowtide", "eager", "inductor", "checkpoint", "lowtide@lean"]


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str | Path]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    steps: list[Step]
    is_timed: bool = False  # Its steps need the machine to themselves.
    is_required: bool = False  # Nothing after it can run unless it passes.


def list_stages(device: str) -> list[Stage]:
    on_gpu, python = device == "cuda", sys.executable
    target = "cuda" if on_gpu else "host"
    pytest = [python, "-m", "pytest", "-q", "--tb=short", f"--target={target}"]
    tests = [Step(f"test {name}", [*pytest, f"test/python/test_{name}.py"]) for name in TESTS]

    bandwidth: list[str | Path] = [python, BENCH / "bandwidth.py", f"--device={device}"]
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

    size = ["--full"] if on_gpu else ["--steps=1"]
    measure: list[str | Path] = [python, BENCH / "measure.py", f"--device={device}", *size]
    yardstick = [Step(f"measure {w} {c}", [*measure, w, c]) for w in WORKLOADS for c in CONTENDERS]
    return [
        Stage(_list_build_steps(), is_timed=True, is_required=True),
        Stage(tests),
        Stage(sanitizers),
        Stage([Step("bandwidth", bandwidth), *yardstick], is_timed=True),
    ]


def _list_build_steps() -> list[Step]:
    """A bundle brings the compiler. The runtime is built here, against this machine's PyTorch."""
    module = "_runtime" + importlib.machinery.EXTENSION_SUFFIXES[0]
    if (BIN / module).exists():
        return []
    folder = ROOT / "build" / "runtime"
    options = ["-DLOWTIDE_BUILD_COMPILER=OFF", "-DLOWTIDE_BUILD_TESTS=OFF", "-DCMAKE_CXX_FLAGS=-O1"]
    built = [folder / "bin" / name for name in (module, "torch-version")]
    jobs = len(os.sched_getaffinity(0))
    return [
        Step(
            "configure", ["cmake", "-B", folder, f"-DPython_EXECUTABLE={sys.executable}", *options]
        ),
        Step("build", ["cmake", "--build", folder, "--target", "_runtime", f"-j{jobs}"]),
        Step("install", ["cmake", "-E", "copy", *built, BIN]),
    ]
