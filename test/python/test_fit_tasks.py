"""The jobs that `lowtide fit` builds for images, experts and TRL's tasks."""

import pytest
import torch
import transformers as hf

from lowtide._fit import comparison, hub
from lowtide._fit.images import Images
from lowtide._fit.recipe import Recipe

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1}
TEXT = SIZES | {"num_key_value_heads": 2, "head_dim": 32, "vocab_size": 512}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
TOWER = SIZES | {"image_size": 64, "patch_size": 8}
GRID = {"depth": 1, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}
CONFIGS = {
    "llava": lambda: hf.LlavaConfig(
        text_config=hf.LlamaConfig(**TEXT),
        vision_config=hf.CLIPVisionConfig(**TOWER),
        image_token_index=9,
    ),
    "gemma3": lambda: hf.Gemma3Config(
        text_config=TEXT, vision_config=TOWER, image_token_index=9, mm_tokens_per_image=16
    ),
    "smolvlm": lambda: hf.SmolVLMConfig(
        text_config=TEXT | {"model_type": "llama"}, vision_config=TOWER, image_token_id=9
    ),
    "qwen3_vl": lambda: hf.Qwen3VLConfig(
        text_config=TEXT | {"rope_parameters": ROPE},
        vision_config=GRID | {"out_hidden_size": 64, "deepstack_visual_indexes": [0]},
        image_token_id=9,
    ),
}


def count_rows(recipe):
    rows = comparison.compare(recipe, recipe.question.answer())
    return {row.name: row.total_bytes for row in rows}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_real_model_trains_its_tower_on_the_batch_of_images(name, tmp_path):
    CONFIGS[name]().save_pretrained(tmp_path)
    if name == "gemma3":
        hf.Gemma3ImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path)
    described = hub.read(str(tmp_path))
    recipe = Recipe(described, "h100", precision="fp32", images=Images(2, 96, 128))
    assert recipe.pictures.is_guessed == (name != "gemma3")
    model = described.kind(described.config)
    model(**recipe.make_batch(2, recipe.image_tokens + 5)).loss.backward()
    assert any(w.grad is not None for path, w in model.named_parameters() if "patch_emb" in path)
    with pytest.raises(ValueError, match="leaves no text"):
        recipe.make_batch(1, recipe.image_tokens)


def test_images_add_their_tower_to_the_job():
    described = hub.describe(CONFIGS["gemma3"]())
    text, both = (Recipe(described, "h100", 2, 64, images=n) for n in (None, Images(2, 64, 64)))
    trained = [
        sum(w.nbytes for w in r.module.parameters() if w.requires_grad) for r in (text, both)
    ]
    graphs = [captured.graph for captured, _ in both.question._traced.calls]
    gradients = sum(gradient.nbytes for graph in graphs for gradient in graph.gradients.values())
    assert gradients > 1.2 * trained[0] and trained[1] > 1.2 * trained[0]
    assert both.question.answer().breakdown["optimizer"] == pytest.approx(2 * trained[1], rel=0.01)


def test_all_linear_reaches_stacked_experts_without_a_driver():
    config = hf.Qwen3MoeConfig(
        **TEXT, moe_intermediate_size=32, num_experts=8, num_experts_per_tok=2
    )
    recipe = Recipe(hub.describe(config), "a100-80gb", length=64, lora=2)
    trained = {path: w for path, w in recipe.module.named_parameters() if w.requires_grad}
    assert any("experts" in path for path in trained)
    state = recipe.question.answer().breakdown["optimizer"]
    assert state == pytest.approx(2 * sum(w.nbytes for w in trained.values()), rel=0.01)


def test_dpo_holds_a_reference_model_unless_it_has_adapters():
    described = hub.describe(hf.LlamaConfig(**TEXT))
    full, adapted = (Recipe(described, "h100", 1, 64, lora=r, task="dpo").as_trl() for r in (0, 2))
    plan, weights = full.question.answer(), sum(w.nbytes for w in full.module.parameters())
    assert plan.breakdown["weights"] == 2 * weights
    assert plan.breakdown["optimizer"] == pytest.approx(2 * weights, rel=0.01)
    assert full.question.call[2]["input_ids"].shape == (2, 64)
    assert adapted.question._job[0].weight_bytes < 1.2 * weights


def test_grpo_holds_the_cache_of_every_sample_that_it_generates():
    config = hf.LlamaConfig(**TEXT | {"num_hidden_layers": 6})
    recipe = Recipe(hub.describe(config), "h100", 2, 512, accumulate=256, task="grpo").as_trl()
    cache = 2 * 256 * 512 * 6 * 2 * 64 * torch.bfloat16.itemsize
    assert recipe.generation_bytes == pytest.approx(cache, rel=0.02)
    assert all(cache < total < 1.2 * cache for total in count_rows(recipe).values())
