"""The CUDA executor: contexts, streams, driver errors, alignment and graph replay."""

import contextlib
import copy
import gc
import subprocess
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import emulator
import lowtide
from lowtide._run.programs import cuda_graphs
from support import assert_agrees, assert_same, assert_same_gradients, compiled, leaf, mlp, run_step

pytestmark = pytest.mark.cuda_executor


@pytest.fixture
def unchecked(monkeypatch):
    """Checking mode waits for the device, and launches one by one."""
    monkeypatch.delenv("LOWTIDE_CHECK")


def test_a_step_never_waits_for_the_device(unchecked, target):
    model, x = mlp(dropout=0.1), leaf(8, 32)
    step = compiled(lambda x, y: F.cross_entropy(model(x), y))
    y = torch.randint(32, (8,))
    step(x, y).backward()
    if target == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(x, y).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    names = ["cuStreamSynchronize", "cuMemcpyDtoHAsync_v2", "cuModuleLoadDataEx", "cuLaunchKernel"]
    before = list(map(emulator.count_calls, names))
    with torch.profiler.profile() as profile:
        step(x, y).backward()
    after = list(map(emulator.count_calls, names))
    assert after[:-1] == before[:-1] and after[-1] > before[-1]
    # Only the CPU's own assertion reads a value. On a GPU it is a kernel.
    names = [event.name for event in profile.events()]
    assert names.count("aten::item") == names.count("aten::_assert_async") == 1


def test_backward_on_a_thread_that_has_no_context():
    model, x = mlp(), leaf(8, 32)
    twin = copy.deepcopy(model)
    model(x).sum().backward()
    thread = threading.Thread(target=compiled(twin)(x).sum().backward)
    thread.start()
    thread.join()
    assert_same_gradients(model, twin)


@pytest.mark.real_gpu
def test_work_goes_to_the_current_stream(unchecked):
    model, x, side = mlp(), torch.zeros(64, 32), torch.cuda.Stream()
    twin = copy.deepcopy(model)
    step = compiled(twin)
    with torch.cuda.stream(side):
        step(x).sum().backward()
        twin.zero_grad()
        torch.cuda.synchronize()
        torch.cuda._sleep(10**8)
        step(x.fill_(1).cumsum(1)).sum().backward()
    torch.cuda.synchronize()
    model(x.cumsum(1)).sum().backward()
    assert_same_gradients(model, twin)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "name",
    """cuCtxGetCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuModuleLoadDataEx cuModuleGetFunction
    cuLaunchKernel cuMemsetD8Async cuMemcpyDtoHAsync_v2 cuStreamSynchronize""".split(),  # noqa: SIM905
)
def test_every_driver_error_surfaces_and_the_next_call_works(name):
    # Small whole numbers make the product exact in any order of summation.
    factor, x = sum(name.encode()), torch.randint(-8, 8, (8, 8)).float()
    function = compiled(lambda x: (x * factor) @ x)
    emulator.driver().lowtideFailNext(name.encode())
    with pytest.raises(RuntimeError, match=f"a planted failure of {name}"):
        function(x)
    assert torch.equal(function(x), (x * factor) @ x)


@pytest.mark.real_gpu
def test_a_target_out_of_range_fails_an_assertion_on_the_device():
    """In a process of its own, since nothing can use the GPU after that."""
    script = """if True:
        import torch
        import torch.nn.functional as F
        loss = torch.compile(lambda x, t: F.cross_entropy(x, t), backend="lowtide")
        loss(torch.randn(2, 5).cuda(), torch.tensor([1, 5]).cuda()).item()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode != 0 and "device-side assert" in done.stderr


def test_tensors_that_start_off_a_vector():
    def function(x, total):
        total.add_(x.detach())
        return x.tanh() * total.sum()

    planned, totals = compiled(function), torch.ones(2, 65)
    for start in (0, 1):
        x, tangent = torch.randn(65)[start:][:64].requires_grad_(), torch.randn(65)[start:][:64]
        got, want = (
            f(x, total[start:][:64]) for f, total in zip((planned, function), totals, strict=True)
        )
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y, x, tangent) for y in (got, want)))
        assert_close(totals[0], totals[1])


def test_cpu_scalars_beside_the_device():
    def function(x, scale):
        return (x * scale + x.shape[0] ** -0.5).softmax(-1), x.sum().cpu().detach() + scale

    assert_agrees(function, leaf(9, 12), torch.tensor(1.5, device="cpu"), dynamic=True)


def test_only_masks_that_follow_from_the_sizes_are_dropped(tmp_path):
    def function(x, given):
        causal = torch.arange(24)[:, None] >= torch.arange(24)
        x = F.scaled_dot_product_attention(x, x, x.tanh(), causal)
        return F.scaled_dot_product_attention(x, x, x.tanh(), given)

    assert_agrees(function, leaf(2, 3, 24, 8), torch.ones(24, 24, dtype=torch.bool).tril())
    lowtide.plans()[0].save_mlir(tmp_path / "graph.mlir")
    calls = [
        line for line in (tmp_path / "graph.mlir").read_text().splitlines() if "attention" in line
    ]
    assert [line.split('"(')[1].split(")")[0].count("%") for line in calls[:2]] == [2, 3]


class TestGraphReplay:
    """Each case repeats until addresses do, and must be right at every step."""

    @pytest.fixture(autouse=True)
    def replays(self, unchecked, target, monkeypatch):
        record, replays = cuda_graphs._record if target == "cuda" else emulator.record, []

        def counting(work):
            replay = record(work)
            return lambda: (replays.append(None), replay())[1]

        monkeypatch.setattr(cuda_graphs, "find_recorder", lambda _: counting)
        with contextlib.nullcontext() if target == "cuda" else emulator.caching_allocator():
            yield
        assert replays

    def repeat(self, case, **options):
        model = mlp(layers=2)
        twin = copy.deepcopy(model)
        planned, x, y = (
            compiled(twin, cuda_graphs=True, **options),
            torch.ones(8, 32),
            torch.ones(8, 32),
        )
        for _ in range(12):
            x.normal_(), y.normal_()
            assert_close(case(planned, x, y), case(model, x, y), rtol=1e-4, atol=1e-4)
            assert_same_gradients(model, twin)
            with torch.no_grad():
                for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
                    ours.copy_(theirs.mul_(0.99))
                    ours.grad = theirs.grad = None

    def test_outputs_survive_and_gradients_accumulate(self, budget):
        def case(model, x, y):
            first = model(x)
            first.sum().backward()
            model(y).square().sum().backward()
            return first

        self.repeat(case, budget=budget)

    @pytest.mark.parametrize("order", [1, -1])
    def test_two_forwards_before_their_backwards(self, order):
        def case(model, x, y):
            for output in [model(x), model(y)][::order]:
                output.square().sum().backward()

        self.repeat(case)

    def test_retain_graph(self):
        def case(model, x, y):
            loss = model(x).square().sum()
            loss.backward(retain_graph=True)
            loss.backward()

        self.repeat(case, budget="min")

    def test_changing_sizes(self):
        def case(model, x, y):
            for rows in (8, 5):
                model(x[:rows]).square().sum().backward()

        self.repeat(case, dynamic=True)

    def test_each_replay_draws_new_masks(self):
        weight, x, masks = torch.eye(32), torch.ones(8, 32, requires_grad=True), set()
        function = compiled(lambda x: F.dropout(x @ weight, 0.5) @ weight, cuda_graphs=True)
        for _ in range(12):
            y, x.grad = function(x), None
            y.sum().backward()
            assert torch.equal(x.grad, y)
            masks.add(hash(tuple(y.flatten().tolist())))
        assert len(masks) == 12

    def test_batch_norm_moves_once_a_step(self):
        model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.BatchNorm1d(32), mlp(1))
        twin, x = copy.deepcopy(model), torch.randn(8, 32)
        planned = compiled(twin, cuda_graphs=True, budget="min")
        for _ in range(12):
            assert_same(run_step(planned, [x], {}), run_step(model, [x], {}))

    def test_recordings_hold_no_tensor(self):
        model, x = mlp(layers=2), torch.randn(8, 32)
        planned = compiled(model, cuda_graphs=True)
        for _ in range(12):
            planned(x).sum().backward()
        storage = weakref.ref(x.untyped_storage())
        del x
        gc.collect()
        assert storage() is None
