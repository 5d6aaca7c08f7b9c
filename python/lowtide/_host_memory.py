"""How much of the host's memory this process may still take."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

# For each version of control groups: where it is mounted, its limit, its use, and the line of
# `memory.stat` with the cached files that the kernel would drop first.
_VERSIONS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


def find_free_bytes(root: Path = Path("/")) -> int:
    """A container sees the whole machine in /proc/meminfo, so its own limits count too."""
    found = re.search(r"MemAvailable: *(\d+) kB", (root / "proc/meminfo").read_text())
    return max(min([int(found[1]) * 1024 if found else 2**62, *_list_rooms(root)]), 0)


def _list_rooms(root: Path) -> Iterator[int]:
    """What is left in each group that holds this process, and in the groups around those."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        for mount, *names in filter(None, map(_VERSIONS.get, controllers.split(","))):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                # A group may be hidden from a container, or have "max" for its limit.
                with contextlib.suppress(OSError, ValueError):
                    yield _read_room(root / mount / folder, *names)


def _read_room(folder: Path, limit: str, use: str, cached: str) -> int:
    room = int((folder / limit).read_text()) - int((folder / use).read_text())
    statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    return room + int(statistics.get(cached, 0))
