import functools
import gc
import sys

import pytest
import torch

import support
from lowtide import _backend
from lowtide._explain import plan
from lowtide._run import step
from lowtide._run.account import account
from lowtide._toolchain import compiler, extension
from lowtide._torch import tracer


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        choices=["host", "emulated-cuda", "dry-cuda", "cuda"],
        help="what runs the kernels; by default the host, or for test_gpu_* the emulator",
    )


def pytest_configure(config):
    gc.set_threshold(50_000)  # A full collection walks all of PyTorch's objects.
    torch.set_num_threads(min(torch.get_num_threads(), 4))  # More would add to each plan's peak.
    config.addinivalue_line("markers", "runs_no_graph: it compiles, but no graph is to run")
    config.addinivalue_line("markers", "emulated: needs the emulator")
    config.addinivalue_line("markers", "cuda_executor: needs the emulator or a GPU")
    config.addinivalue_line("markers", "real_gpu: needs --target=cuda")
    config.addinivalue_line("markers", "host_assertion: on a GPU it would end the process's work")
    if config.getoption("target") in ("cuda", "dry-cuda"):
        torch.set_default_device("cuda")
        torch.backends.cudnn.allow_tf32 = False
        if torch.__version__ < "2.12":  # Its Dynamo cannot trace this under a default device.
            del torch.Tensor.unflatten


def pytest_ignore_collect(collection_path, config):
    """Without CUDA tensors, test_dry_gpu.py runs that folder in processes of its own."""
    has_cuda = config.getoption("target") in ("cuda", "dry-cuda")
    return (collection_path.name == "cuda" and not has_cuda) or None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that compiles with Lowtide fails unless a graph gets there."""

    def spy(owner, name, note):
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args, **kwargs):
            note(kwargs.get("backend"))
            return original(*args, **kwargs)

        patches.setattr(owner, name, call)

    def note_backend(backend):
        asked.append(getattr(backend, "func", backend) in ("lowtide", _backend.compile_module))

    asked = []
    support.REACHED.clear()
    with pytest.MonkeyPatch.context() as patches:
        spy(torch, "compile", note_backend)
        spy(step.Step, "__call__", support.REACHED.append)
        spy(step.Step, "predict", support.REACHED.append)
        spy(_backend, "record_plan", support.REACHED.append)
        result = yield
    if any(asked):
        assert support.REACHED or item.get_closest_marker("runs_no_graph"), "no graph ran"
    return result


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def fresh_process(cache_folder, monkeypatch):
    """Every test runs in checking mode, and starts with nothing compiled."""
    monkeypatch.setenv("LOWTIDE_CHECK", "1")
    monkeypatch.setenv("LOWTIDE_CALIBRATE", "0")  # So that plans are the same on every machine.
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(cache_folder))
    monkeypatch.setattr(plan, "_plans", [])
    account.find_account.cache_clear()
    tracer.breaks.clear()
    torch.compiler.reset()
    torch.manual_seed(0)
    if primitive := sys.modules.get("lowtide._jax.primitive"):
        primitive._compile.cache_clear()
        primitive._find_program.cache_clear()


@pytest.fixture(autouse=True)
def target(request, monkeypatch, fresh_process):
    chosen = request.config.getoption("target")
    if request.node.get_closest_marker("real_gpu") and chosen != "cuda":
        pytest.skip("needs --target=cuda")
    if request.node.get_closest_marker("host_assertion") and chosen == "cuda":
        pytest.skip("a failed assertion on a GPU fails all that follows it")
    if chosen == "dry-cuda":
        monkeypatch.delenv("LOWTIDE_CHECK")  # It has no values to check.
    chosen = chosen or ("emulated-cuda" if request.path.name.startswith("test_gpu_") else "host")
    if request.node.get_closest_marker("emulated") and chosen != "emulated-cuda":
        pytest.skip("tests the emulator")
    if request.node.get_closest_marker("cuda_executor") and chosen == "host":
        pytest.skip("tests the CUDA executor")
    monkeypatch.setattr(
        support, "DEFAULTS", {"target": chosen} if chosen == "emulated-cuda" else {}
    )
    return chosen


@pytest.fixture(params=["auto", "lean", "min"])
def budget(request):
    return request.param


def choose_products(are_own):
    before = extension.runtime().choose_own_products(are_own)
    yield
    extension.runtime().choose_own_products(before)


@pytest.fixture(params=["own", "library"])
def products(request):
    """Who does the host's products and attention, which otherwise depends on the processor."""
    yield from choose_products(request.param == "own")


@pytest.fixture
def library_products():
    """For a test that compares PyTorch's allocator with a plan less its `library_bytes`, of
    which it sees oneDNN's share and not MKL's. Or for one that times PyTorch's own attention.
    """
    yield from choose_products(False)


@pytest.fixture(params=["host", "emulated-cuda"])
def both_generators(request, target, monkeypatch):
    """Runs a test with the kernels of a CPU and with those of a GPU, unless --target has chosen."""
    if request.param == "host":
        return
    if target != "host":
        pytest.skip("--target has chosen the kernels")
    monkeypatch.setattr(support, "DEFAULTS", {"target": request.param})


@pytest.fixture
def in_tiles(monkeypatch):
    """Has JAX run small programs in loops and behind fences, even if that saves nothing."""
    from lowtide._jax import machine, replay

    def force(limit, held=0):
        flags = [f"--stream-limit={limit}", f"--stream-held={held}"]
        monkeypatch.setattr(compiler, "run", lambda graph, given: run(graph, [*given, *flags]))

    run = compiler.run
    monkeypatch.setattr(replay, "_LEAST_GROUP_BYTES", 0)
    monkeypatch.setattr(machine.Machine, "measure", lambda *_: machine.Memory(0))
    monkeypatch.setattr("lowtide._jax.search._Search.is_slower", lambda *_: False)
    return force
