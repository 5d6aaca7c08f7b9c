import pytest

from lowtide._host_memory import find_free_bytes

GIB = 2**30
CASES = {
    "no groups": ({}, 64),
    "no limit": ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, 64),
    "a limit further up": (
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": 16 * GIB,
            "sys/fs/cgroup/pod/memory.current": 10 * GIB,
            "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {2 * GIB}",
        },
        8,
    ),
    "version 1, seen from a container": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 0",
        },
        3,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_containers_limit_counts(name, tmp_path):
    files, gib = CASES[name]
    for path, text in {"proc/meminfo": f"MemAvailable: {64 * 2**20} kB", **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert find_free_bytes(tmp_path) == gib * GIB
