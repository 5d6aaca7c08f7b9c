"""Each fault ends in a clear error or a clean compile."""

import errno
import os
import pty
import signal
import sys
import termios
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves

import lowtide
from lowtide import _native
from lowtide._toolchain import cache as _cache
from lowtide._toolchain import compiler, extension, targets
from support import assert_agrees, compiled, leaf


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Makes a script the compiler for one run. `$real` is the compiler itself."""
    compiler.describe_compiler()
    find, script = _native.find, tmp_path / "compiler"

    def install(commands):
        script.write_text(f'#!/bin/sh\nreal="{find("lowtide-compile")}"\nrm "$0"\n{commands}\n')
        script.chmod(0o700)

    def find_script(name):
        return script if name == "lowtide-compile" and script.exists() else find(name)

    monkeypatch.setattr(_native, "find", find_script)
    return install


def assert_trains(function):
    x = leaf(5)
    function(x).sum().backward()
    torch.testing.assert_close(x.grad, x.detach().exp())


def test_a_killed_compiler(cache, stand_in):
    function = compiled(lambda x: x.exp())
    stand_in("printf LOWTIDE; kill -9 $$")
    with pytest.raises(RuntimeError, match="lowtide-compile was killed"):
        function(leaf(5))
    assert not list(cache.iterdir())
    assert_trains(function)


@pytest.mark.parametrize(
    "commands",
    [
        "ulimit -c 0; kill -SEGV $$",
        "echo 'LLVM ERROR: out of registers' >&2; exit 1",
        """sed 's/tide.end_forward/tide.end_stage tide.end_forward/' | "$real" "$@" """,
        # Words that look like those of another outcome do not make it one.
        "echo 'the budget of 1 bytes cannot be met; the smallest that can is 2' >&2; exit 70",
    ],
)
def test_a_fault_of_the_compiler_is_called_one(commands, cache, stand_in):
    stand_in(commands)
    with pytest.warns(lowtide.UnplannedWarning, match="a fault of Lowtide's.*budget does not hold"):
        assert_trains(compiled(lambda x: x.exp(), budget="1GiB"))
    assert "fault" in lowtide.plans()[0].unplanned_reason


def test_a_limit_of_the_compiler_is_not_called_a_fault():
    with pytest.warns(lowtide.UnplannedWarning, match="at most 32 dimensions") as caught:
        assert_trains(compiled(lambda x: x.reshape(*[1] * 32, 5).exp()))
    assert "fault" not in str(caught.pop(lowtide.UnplannedWarning).message)


def test_a_plan_that_survives_a_fault_says_so_in_every_run(cache, stand_in):
    verdict = '{"outcome": "success", "survived_faults": ["some plans are left out"]}'
    stand_in(f""""$real" "$@"; echo '{verdict}' >&2""")
    with pytest.warns(RuntimeWarning, match="larger or slower.*some plans are left out"):
        assert_trains(compiled(lambda x: x.exp()))
    assert lowtide.plans()[0].planned_share == 1
    assert not list(cache.iterdir())


def test_ctrl_c_stops_the_compiler_too(cache, stand_in, tmp_path):
    function = compiled(lambda x: x.exp())
    stand_in(f"echo $$ > {tmp_path}/pid; cat > /dev/null; kill -INT $PPID; exec sleep 600")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            function(leaf(5))
    finally:
        signal.signal(signal.SIGINT, handler)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
    assert_trains(function)


def test_a_full_disk(cache, monkeypatch):
    def open_full(descriptor, mode):
        os.close(descriptor)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fdopen", open_full)
    with pytest.warns(UserWarning, match="without its cache.*No space left"):
        assert_trains(compiled(lambda x: x.exp()))
    assert not list(cache.iterdir())


def test_an_entry_of_another_graph_is_not_run(cache):
    assert_agrees(lambda x: x.exp(), leaf(5))
    assert_agrees(lambda x: x.tanh(), leaf(5))
    first, second = cache.glob("*.program")
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    torch.compiler.reset()
    assert_agrees(lambda x: x.exp(), leaf(5))
    assert_agrees(lambda x: x.tanh(), leaf(5))
    assert all(entry.stat().st_mode & 0o077 == 0 for entry in cache.iterdir())


def test_the_key_covers_all_that_a_program_depends_on(cache, monkeypatch):
    def count_entries(**options):
        torch.compiler.reset()
        assert_trains(compiled(lambda x: x.exp(), **options))
        return len(list(cache.glob("*.program")))

    assert [count_entries(), count_entries(), count_entries(budget="min")] == [1, 1, 2]
    monkeypatch.setattr(compiler, "describe_compiler", lambda: "another compiler")
    assert count_entries() == 3
    assert torch.__version__ in targets.describe_host()
    monkeypatch.setattr(targets, "describe_host", lambda: "another processor")
    assert count_entries() == 4


def test_writers_of_one_entry_never_leave_a_mixture(cache):
    contents = [bytes([index]) * 2**20 for index in range(4)]

    def churn(content):
        for _ in range(10):
            _cache.write("key", "program", content)
            assert _cache.read("key", "program") in contents

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, contents))
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("budget", ["auto", "64MiB"])
def test_two_threads_make_the_first_call_at_once(budget):
    function, barrier = compiled(lambda x: x.exp(), budget=budget), threading.Barrier(2)

    def work(_):
        barrier.wait()
        for _ in range(20):
            assert_trains(function)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    assert {plan.planned_share for plan in lowtide.plans()} == {1}


def test_a_long_compile_shows_its_progress_on_a_terminal(cache, stand_in, monkeypatch):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    os.set_blocking(screen, False)
    stand_in('sleep 1.5; exec "$real" "$@"')
    monkeypatch.setattr(compiler, "_QUIET_SECONDS", 1)
    with os.fdopen(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        assert_trains(compiled(lambda x: x.exp()))
        assert "Lowtide: planning and compiling, 1 s" in os.read(screen, 999).decode()
    os.close(screen)


def test_a_guarded_load_is_checked_at_each_call():
    graph = """tide.graph version 2 bounds [8] {
      %x = tide.input 0 <[s0]> : tensor<?xf32>
      %first = tide.view %x <[4]> : tensor<?xf32> to tensor<4xf32>
      %y = tide.pad %first low <[1]> in <[6]> : tensor<4xf32> to tensor<6xf32>
      tide.end_forward %y : tensor<6xf32>
    }"""
    runtime = extension.runtime()
    program = runtime.Program(compiler.run(graph, ["-o", "-"]), "")

    def run(length):
        x = torch.ones(length, device="cpu")
        call = runtime.CallOptions([length], x.device, None, False, None)
        return program.forward([x], call, runtime.Differentiation())

    assert tree_leaves(run(4))[0].tolist() == [0, 1, 1, 1, 1, 0]
    with pytest.raises(RuntimeError, match="outside its buffer"):
        run(3)
