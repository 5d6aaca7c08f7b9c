"""Writes a weak function that succeeds for each name of NVIDIA's that PyTorch calls."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

FAMILIES = re.compile(r"\b(?:__cuda|cuda|cublas|cudnn)[A-Z]\w*")
# These need no device, and their answers matter, so they stay with NVIDIA's libraries.
REAL = re.compile(r"CallConfiguration|Error(Name|String)|cudnnGet(Version|CudartVersion|Property)")
LAUNCHES = re.compile(r"[gG]em[mv]|cublasLtMatmul$|BackendExecute|(Training|Backward)Ex$|KernelExC")

folder = Path(importlib.util.find_spec("torch").origin).parent / "lib"
libraries = [folder / f"lib{name}.so" for name in ("c10_cuda", "torch_cuda", "torch_python")]
present = [library for library in libraries if library.exists()]
wanted = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *present], text=True)
names = sorted({name for name in FAMILIES.findall(wanted) if not REAL.search(name)})
lines = ["void lowtideNoteLaunch(void);\n"]
for name in names:
    note = "lowtideNoteLaunch(); " if LAUNCHES.search(name) else ""
    lines.append(f"__attribute__((weak)) long {name}(void) {{ {note}return 0; }}\n")
Path(sys.argv[1]).write_text("".join(lines))
