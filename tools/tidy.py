"""Runs clang-tidy on each source whose inputs differ from those with which it last passed.

`.ci/tidy-passed` has a digest of those inputs for each source: its text, the project's headers that
it includes, its flags, the checks, and the releases of LLVM and PyTorch. The file is committed, so
that a bare machine skips them too. Delete it to check everything.
"""

import functools
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD, RECORD = ROOT / "build", ROOT / ".ci/tidy-passed"


def ask(*command: str | Path) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True)


def list_files(pattern: str) -> list[str]:
    return sorted(ask("git", "ls-files", "-co", "--exclude-standard", pattern).splitlines())


@functools.cache
def digest_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def find_inputs() -> dict[str, list[Path]]:
    """For each source that was built, the files within the project that the compiler read."""
    inputs: dict[str, list[Path]] = {}
    for block in ask("ninja", "-C", BUILD, "-t", "deps").split("\n\n"):
        head, *lines = block.splitlines() or [""]
        paths = [Path(os.path.normpath(BUILD / line.strip())) for line in lines]
        own = [p for p in paths if p.is_relative_to(ROOT) and "site-packages" not in p.parts]
        own = [p for p in own if not p.name.startswith("cmake_pch")]
        sources = [p for p in own if p.suffix == ".cpp"]
        if sources and head.endswith("(VALID)") and all(map(Path.exists, own)):
            inputs.setdefault(str(sources[0].relative_to(ROOT)), []).extend(own)
    return inputs


def digest_sources() -> dict[str, str]:
    shared = [ask("llvm-config", "--version"), importlib.metadata.version("torch")]
    shared += [digest_file(ROOT / name) for name in list_files("*.clang-tidy")]
    flags: dict[str, set[str]] = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = (word for word in entry["command"].split() if word.startswith(("-D", "-W", "-std")))
        flags.setdefault(entry["file"], set()).update(w.replace(str(ROOT), "") for w in words)
    digests = {}
    for source, paths in find_inputs().items():
        own = {*map(digest_file, paths), *flags.get(str(ROOT / source), ())}
        digests[source] = hashlib.sha256(repr([*shared, *sorted(own)]).encode()).hexdigest()[:16]
    return digests


def passes(source: str) -> bool:
    # The fuzzers and the other project have no entry in this build, and borrow a neighbour's flags.
    folders = ask("llvm-config", "--includedir").strip(), BUILD / "include"
    headers = [f"--extra-arg=-isystem{folder}" for folder in folders]
    command: list[str | Path] = ["clang-tidy", "-p", BUILD, "--quiet", *headers, source]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout, done.stderr, file=sys.stderr)
    return done.returncode == 0


def main() -> int:
    RECORD.touch()
    recorded, digests = set(RECORD.read_text().splitlines()), digest_sources()
    lines = {source: f"{digests.get(source)} {source}" for source in list_files("*.cpp")}
    stale = [source for source, line in lines.items() if line not in recorded]
    print(f"clang-tidy checks {len(stale)} of {len(lines)} sources.", flush=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failed = {
            source for source, ok in zip(stale, pool.map(passes, stale), strict=True) if not ok
        }
    passed = sorted((lines.keys() & digests.keys()) - failed)
    RECORD.write_text("".join(f"{lines[source]}\n" for source in passed))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
