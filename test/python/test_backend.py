"""Options, the cache, and what cannot be planned."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch.testing import assert_close

import lowtide
from lowtide._toolchain import compiler
from support import assert_agrees, compiled, leaf, mlp


def test_the_backend_is_found_by_name_alone(tmp_path):
    script = "import torch; print(torch.compile(lambda x: x * 2, backend='lowtide')(torch.ones(1)))"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.strip() == "tensor([2.])", done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bugdet": "lean"}, "no option 'bugdet'; it accepts budget, rng"),
        ({"rng": "philox"}, "'counter' or 'eager'"),
        ({"target": "cuda"}, "'auto' or 'emulated-cuda'"),
        ({"cuda_graphs": "yes"}, "False or True"),
        *(
            ({"budget": bad}, "'auto', 'lean', 'min'.*GiB")
            for bad in ("12 gigs", -1, None, True, "")
        ),
    ],
)
@pytest.mark.runs_no_graph
def test_bad_options_say_what_is_accepted(options, message):
    with pytest.raises(ValueError, match=message):
        compiled(lambda x: x + 1, **options)(torch.ones(1))


@pytest.mark.parametrize(
    ("budget", "size"),
    [("1.5KiB", 1536), ("2 kb", 2000), (100, 100), (1e3, 1000), ("0.001MB", 1000)],
)
def test_sizes(budget, size):
    with pytest.raises(lowtide.BudgetError) as raised:
        compiled(lambda x: x + 1, budget=budget)(torch.ones(1024))
    assert (raised.value.budget_bytes, raised.value.smallest_bytes) == (size, 4096)


def test_a_budget_error_changes_no_buffer():
    norm = torch.nn.BatchNorm1d(4)
    with pytest.raises(lowtide.BudgetError):
        compiled(norm, budget=0)(torch.randn(8, 4))
    assert norm.num_batches_tracked == 0


def test_auto_shrinks_to_the_memory_that_is_free(monkeypatch):
    monkeypatch.setattr("lowtide._toolchain.targets.Target.available_bytes", lambda *_: 2**23)
    assert_agrees(mlp(8, 64), leaf(1024, 64))
    assert 2**22 < lowtide.plans()[0].peak_bytes <= 2**23


def test_a_saved_graph_gives_the_same_plan(tmp_path):
    model = mlp(1)
    compiled(model, budget="lean")(leaf(8, 32))
    [plan] = lowtide.plans()
    assert (
        plan.total_bytes - plan.peak_bytes == sum(p.nbytes for p in model.parameters()) + 8 * 32 * 4
    )
    plan.save_mlir(tmp_path / "graph.mlir")
    command = ["lowtide-opt", tmp_path / "graph.mlir", "--tide-plan=budget=lean"]
    assert f"peak_bytes = {plan.peak_bytes - plan.library_bytes} " in subprocess.check_output(
        command, text=True
    )


def test_locations_name_the_module_and_the_line(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(4, 4)

        def forward(self, x):
            return self.inner(x)

    compiled(Model())(leaf(2, 4))
    lowtide.plans()[0].save_mlir(tmp_path / "graph.mlir")
    line = Model.forward.__code__.co_firstlineno + 1
    assert f'loc("self.inner"("{__file__}":{line}:0))' in (tmp_path / "graph.mlir").read_text()


def test_the_cache_serves_a_second_compile_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path / "cache"))
    runs, original = [], compiler.run
    monkeypatch.setattr(compiler, "run", lambda *args: runs.append(1) or original(*args))

    def count_compiles():
        torch.compiler.reset()
        assert_agrees(lambda x: x.exp(), leaf(3))
        return len(runs)

    assert [count_compiles(), count_compiles()] == [1, 1]
    assert (tmp_path / "cache").stat().st_mode & 0o777 == 0o700
    [entry] = (tmp_path / "cache").glob("*.program")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [count_compiles(), count_compiles()] == [2, 2]


def test_a_cache_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    with pytest.warns(UserWarning, match="without its cache"):
        assert_agrees(lambda x: x.exp(), leaf(3))
    assert not list(tmp_path.iterdir())


def test_a_shape_without_a_bound_runs_unplanned_and_says_so_once():
    with (
        warnings.catch_warnings(record=True) as caught,
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
    ):
        warnings.simplefilter("always")
        assert_agrees(lambda x: x.repeat_interleave((x > 0).long()).sum(), leaf(9))
        assert_agrees(lambda x: x.repeat_interleave((x < 0).long()).exp().sum(), leaf(9))
    [message] = [str(w.message) for w in caught if w.category is lowtide.UnplannedWarning]
    assert "depends on the values in a tensor" in message
    assert [plan.planned_share for plan in lowtide.plans()] == [0, 0]


@pytest.mark.filterwarnings("ignore::lowtide.UnplannedWarning")
def test_inputs_that_come_to_overlap():
    def function(a, b):
        a.add_(1)
        return a * b

    planned = compiled(function)
    assert_close(planned(torch.ones(4), torch.ones(4)), torch.full((4,), 2.0))
    whole = torch.ones(6)
    assert_close(planned(whole[:4], whole[2:]), torch.tensor([4.0, 4, 2, 2]))


@pytest.mark.filterwarnings("ignore:.*zero or negative")
def test_python_numbers_that_change():
    function, x = compiled(lambda x, scale, shift: x * scale + shift), torch.randn(5)
    for scale, shift in [(0.5, 2), (1.5, 3), (2.5, 0), (-1.0, -7), (3.0, 1000)]:
        assert_close(function(x, scale, shift), x * scale + shift)


def test_state_that_only_library_calls_pass_may_differ_from_its_trace():
    """Fused attention's random state has another shape on a GPU than its fake has."""

    @torch.library.custom_op("lowtide_test::start", mutates_args=())
    def start(x: torch.Tensor) -> torch.Tensor:
        return x[:2] + 1

    @torch.library.custom_op("lowtide_test::finish", mutates_args=())
    def finish(x: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        return x * state.sum()

    start.register_fake(lambda x: x.new_empty(()))
    finish.register_fake(lambda x, state: torch.empty_like(x))
    x = torch.arange(4.0)
    assert torch.equal(compiled(lambda x: finish(x, start(x)))(x), x * 3)
    with pytest.raises(RuntimeError, match=r"start is Float\[2\], but was traced as Float\[\]"):
        compiled(lambda x: start(x) * 2)(x)
