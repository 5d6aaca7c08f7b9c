"""Attention gets the kernel that it gets in eager, and no mask that eager leaves out."""

import contextlib
import copy
import itertools

import pytest
import torch
import transformers as hf
from torch.nn.attention import SDPBackend, sdpa_kernel

import attention_kernels
import lowtide
from bench.harness import dry_gpu
from loops import Loops
from support import assert_same, compiled

LENGTH = 2048


def decoder(dtype=torch.bfloat16, kv_heads=2, layers=2):
    config = hf.LlamaConfig(
        vocab_size=64,
        hidden_size=256,
        intermediate_size=64,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=kv_heads,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config).to(dtype).train()


def batch(length=LENGTH, **more):
    ids = torch.randint(64, (2, length))
    return {"input_ids": ids, "labels": ids, **more}


def kernels(model, inputs):
    def step():
        model(**inputs).loss.backward()

    step()
    return dry_gpu.find_attention(step)


def measure_eager(model, inputs):
    model(**inputs).loss.backward()
    model.zero_grad()
    before = torch.cuda.memory_allocated()
    return dry_gpu.measure(lambda: model(**inputs).loss.backward())[0] - before


def shapes_of_attention(tmp_path):
    lowtide.plans()[-1].save_mlir(tmp_path / "graph.mlir")
    lines = (tmp_path / "graph.mlir").read_text().splitlines()
    return "\n".join(line for line in lines if "_attention" in line and "tide.call" in line)


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("has_mask", [False, True])
def test_a_decoder_runs_eagers_kernel_on_unrepeated_heads(kv_heads, has_mask, tmp_path):
    model = decoder(kv_heads=kv_heads, layers=1 + (kv_heads == 2))
    inputs = batch(attention_mask=torch.ones(2, LENGTH, dtype=torch.long) if has_mask else None)
    assert kernels(compiled(model), inputs) == kernels(model, inputs) != {"efficient"}
    calls = shapes_of_attention(tmp_path)
    assert f"<2x{kv_heads}x{LENGTH}x64x" in calls and f"{LENGTH}x{LENGTH}" not in calls


def test_so_does_one_under_autocast_with_symbolic_sizes():
    model = decoder(torch.float32, layers=1)
    planned = compiled(model, dynamic=True, budget="lean")
    with torch.autocast("cuda", torch.bfloat16):
        for length in (200, 131):
            assert kernels(planned, batch(length)) == kernels(model, batch(length))


def test_the_users_choice_of_kernel_holds():
    model = decoder(kv_heads=4, layers=1)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert kernels(compiled(model), batch(256)) == {"efficient"}


def test_a_padded_batch_keeps_its_mask_and_the_next_need_not(target, tmp_path):
    planned, has_square = compiled(decoder()), []
    for is_padded in (True, False):
        mask = torch.ones(2, 512, dtype=torch.long)
        mask[0, : 7 * is_padded] = 0
        if target == "dry-cuda":
            dry_gpu.answer_reads(bytes([not is_padded]))
        planned(**batch(512, attention_mask=mask)).loss.backward()
        has_square.append("512x512" in shapes_of_attention(tmp_path))
    assert has_square == [True, False]


@pytest.mark.parametrize("budget", ["auto", "lean"])
def test_the_prediction_is_the_real_plan_beside_the_real_eager(budget):
    model, inputs = decoder(), batch(8192)
    predicted = lowtide.plan(model, kwargs=inputs, loss=lambda out: out.loss, budget=budget)
    compiled(lambda: model(**inputs).loss, budget=budget)().backward()
    assert predicted.peak_bytes == pytest.approx(lowtide.plans()[-1].peak_bytes, rel=0.02)
    eager = measure_eager(model, inputs)
    assert predicted.eager_peak_bytes - predicted.library_bytes == pytest.approx(eager, rel=0.05)


def test_the_prediction_for_eager_counts_the_input_of_each_checkpoint():
    model, inputs = decoder(layers=12), batch(8192)
    model.gradient_checkpointing_enable()
    predicted = lowtide.plan(model, kwargs=inputs, loss=lambda out: out.loss)
    eager = measure_eager(model, inputs)
    assert predicted.eager_peak_bytes - predicted.library_bytes == pytest.approx(eager, rel=0.05)


@pytest.mark.real_gpu
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_kernel_that_is_chosen_again_gives_eagers_gradients(kv_heads, dtype, dynamic):
    model, inputs = decoder(dtype, kv_heads), batch(200)
    twin, found = copy.deepcopy(model), []
    for module, function in ((twin, compiled(twin, dynamic, budget="lean")), (model, model)):
        with torch.autocast("cuda", torch.bfloat16):
            function(**inputs).loss.backward()
        found.append({f"parameter {n}": p.grad for n, p in module.named_parameters()})
    assert_same(*found, tolerance=0.05)


def padded_batch(length):
    mask = (torch.arange(length) >= 7).long().repeat(2, 1)
    return batch(length, attention_mask=mask)


@pytest.mark.parametrize(("length", "hides_later_keys"), [(65536, 0), (65536, 1), (65531, 1)])
def test_a_mask_is_never_whole(length, hides_later_keys, target, monkeypatch):
    if target == "dry-cuda":
        dry_gpu.answer_reads(bytes([4 * hides_later_keys]))
    monkeypatch.delenv("LOWTIDE_CHECK", raising=False)
    model, inputs = decoder(), padded_batch(length)
    loss = compiled(lambda: model(**inputs).loss, budget="lean")
    loss().backward()
    before = torch.cuda.memory_allocated()
    allocated = dry_gpu.measure(lambda: loss().backward())[0] - before
    assert allocated <= lowtide.plans()[-1].peak_bytes < 2 * length**2 / 2


@pytest.mark.real_gpu
@pytest.mark.parametrize("length", [1024, 1019])
@pytest.mark.parametrize("is_padded", [False, True])
def test_attention_in_pieces_gives_eagers_gradients(length, is_padded, monkeypatch, tmp_path):
    loops = Loops(monkeypatch, tmp_path)
    loops.above(20000)
    model, inputs = decoder(), padded_batch(length) if is_padded else batch(length)
    twin, found = copy.deepcopy(model), []
    for module, function in ((twin, compiled(twin, budget="min")), (model, model)):
        function(**inputs).loss.backward()
        found.append({f"parameter {n}": p.grad for n, p in module.named_parameters()})
    assert_same(*found, tolerance=0.05)
    assert loops.count >= 1


@pytest.mark.parametrize(
    "backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, None]
)
def test_dropout_runs_by_samples_at_eagers_places_in_the_sequence(backend, monkeypatch, tmp_path):
    weight = torch.randn(128, 128, dtype=torch.bfloat16, requires_grad=True)
    x, generator = torch.randn(64, 32, 128, dtype=torch.bfloat16), torch.cuda.default_generators[0]

    def loss(x):
        heads = (x @ weight).view(64, 32, 2, 64).transpose(1, 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)
        return mixed.float().mean((1, 2))

    def record(step):
        """The samples and the first offset of each forward kernel, and the last offset."""
        calls = []

        def make(kernel, op):
            original = torch.library.get_kernel(op, "CUDA")

            def run(keys, query, *args, **kwargs):
                if "backward" not in op.name() and query.shape[2] > 1:
                    calls.append((len(query), generator.get_offset()))
                return original.call_boxed(keys, query, *args, **kwargs)

            return run

        step(x).sum().backward()
        torch.manual_seed(0)
        with attention_kernels.registered("CUDA", make):
            step(x).sum().backward()
        return calls, generator.get_offset()

    Loops(monkeypatch, tmp_path).above(2**14, held=2**17)
    with sdpa_kernel(backend) if backend else contextlib.nullcontext():
        (_, eager_end), (calls, end) = record(loss), record(compiled(loss))
    assert end == eager_end or backend is None
    starts = itertools.accumulate((samples for samples, _ in calls), initial=0)
    assert [offset for _, offset in calls] == [n % 64 * end // 64 for n in starts][:-1]
    assert sum(samples for samples, _ in calls) == 2 * 64 and len(calls) > 2


def test_dropout_is_not_drawn_again_in_another_capture():
    heads = torch.randn(2, 2, 32, 64, dtype=torch.bfloat16)
    args = heads, heads, heads, None, False, None, False, 0.1
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        state, _ = torch.ops.lowtide.draw_state("flash", 128, heads.dtype, heads.device)
        torch.ops.lowtide.flash_attention_dropout(*args, state)
    with torch.cuda.graph(second), pytest.raises(RuntimeError, match="another CUDA graph"):
        heads.zero_()
        torch.ops.lowtide.flash_attention_dropout(*args, state)
