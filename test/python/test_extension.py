"""The extension is built for another release of PyTorch. tools/check-install does it in full."""

import argparse
import os
import subprocess

import pytest
import torch

from lowtide import _native
from lowtide._budgets import parse_size
from lowtide._toolchain import extension
from lowtide._verify import command
from support import assert_agrees, leaf


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Stands for the source. Its build runs the commands that it is given."""

    def write(*commands):
        steps = " ".join(f"COMMAND ${{CMAKE_COMMAND}} -E {each}" for each in commands)
        text = f"project(Test NONE)\nadd_custom_target(_runtime {steps})\n"
        (tmp_path / "CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.25)\n{text}")

    (tmp_path / "lib/Runtime").mkdir(parents=True)
    monkeypatch.setattr(_native, "find_source", lambda: tmp_path)
    monkeypatch.setattr(torch, "__version__", "2.3.1+cpu")
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path / "cache"))
    return write


def test_another_release_builds_once_for_each_source(project, tmp_path, capsys):
    def is_built():
        assert extension._find_prebuilt() is None and extension._find_built() == real.read_bytes()
        return "building its extension for PyTorch 2.3.1+cpu, once: 100%" in capsys.readouterr().err

    real = _native.find(extension._FILE)
    project("make_directory bin", f"copy {real} bin")
    assert [is_built(), is_built()] == [True, False]
    (tmp_path / "lib/Runtime/Changed.cpp").write_text("int changed;")
    assert [is_built(), is_built()] == [True, False]


def test_a_failed_build_says_what_it_needs(project):
    project("echo Python.h is missing", "false")
    with pytest.raises(ImportError, match=r"(?s)compiler for C\+\+20.*Python.h is missing"):
        extension.runtime.__wrapped__()


def test_only_a_final_release_shares_the_prebuilt_one(monkeypatch):
    release = ".".join(torch.__version__.split(".")[:2])
    for ending, shares in (".9+cu130", True), (".0.dev20260101+cpu", False), ("0.0", False):
        monkeypatch.setattr(torch, "__version__", release + ending)
        assert (extension._find_prebuilt() is not None) == shares


@pytest.mark.parametrize("size", ["8.2 MB", ".5kib", "7.", "12b", "1e3", "3 K", "1.2.3", "٣", "KB"])
def test_python_reads_a_size_as_the_compiler_does(size):
    graph = os.fspath(_native.find_source() / "examples/mlp.mlir")
    line = [_native.find("lowtide-opt"), graph, f"--tide-plan=budget='{size}'"]
    said = subprocess.run(line, capture_output=True, check=False)
    text, parsed = (said.stdout + said.stderr).decode(errors="replace"), parse_size(size)
    expected = (
        ["invalid budget"]
        if parsed is None
        else [f"budget_bytes = {parsed} ", f"of {parsed} bytes"]
    )
    assert any(each in text for each in expected)


def test_lowtide_check_loads_it_from_the_users_cache(monkeypatch):
    def load():
        folders.append(os.environ["LOWTIDE_CACHE_DIR"])

    folders = []
    monkeypatch.setattr(extension, "runtime", load)
    monkeypatch.setattr(command, "_describe_machine", lambda _: [])
    monkeypatch.setattr(command.Cases, "list", lambda _: [("case", load)])
    assert command.run(argparse.Namespace(device="cpu", target="auto", only="")) == 0
    assert folders[0] == os.environ["LOWTIDE_CACHE_DIR"] != folders[1]


def test_condas_python_compiles_and_holds_a_built_extension(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert_agrees(torch.tanh, leaf(3, 5, 7))
    assert extension._hold(b"code").read_bytes() == b"code"
