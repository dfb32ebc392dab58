"""How layers share the cache's blocks, and models of several kinds of layer in a cache that is too small."""

import random

import pytest
import torch
from engine_families import model_of
from engine_helpers import cast, ids, page_bytes, pages_held, prompts_of, stock_tokens, watch_requests
from test_engine_families import NEW, Logits

import warploom as wl
from warploom.engine.layout import PAGE_TOKENS, Arena, Layout
from warploom.models.families import describe
from warploom.models.shard import Shard
from warploom.models.state import KvSpec, RecurrentSpec


def delta_net(heads, channels, dim=128):
    return RecurrentSpec((((3, channels), None), ((heads, dim, dim), torch.float32)))


@pytest.mark.parametrize(
    ("specs", "page_tokens", "groups"),
    [
        pytest.param([KvSpec(8, 128, 128)] * 32, 16, 1, id="Llama-8B"),
        pytest.param([KvSpec(1, 64, 512)] * 27, 16, 1, id="DeepSeek-V2-Lite"),
        pytest.param([KvSpec(8, 64, 64, 128), KvSpec(8, 64, 64)] * 12, 16, 2, id="gpt-oss-20b"),
        pytest.param(([KvSpec(16, 128, 128, 1024)] * 5 + [KvSpec(16, 128, 128)]) * 8, 16, 6, id="Gemma-3-12B"),
        pytest.param(([KvSpec(16, 256, 256, 1024)] * 5 + [KvSpec(4, 512, 512)]) * 10, 16, 11, id="Gemma-4-31B"),
        pytest.param(([delta_net(32, 8192)] * 3 + [KvSpec(4, 256, 256)]) * 8, 64, 25, id="Qwen3.5-9B"),
        pytest.param(([delta_net(32, 8192)] * 3 + [KvSpec(2, 256, 256)]) * 12, 80, 37, id="Qwen3-Next"),
    ],
)
def test_published_shapes_fill_their_blocks_in_few_groups(specs, page_tokens, groups):
    layout = Layout.fitting(specs, torch.bfloat16)
    assert (layout.page_tokens, len(layout.groups)) == (page_tokens, groups)
    assert sum(map(sum, layout.sizes)) >= 0.97 * groups * layout.block_bytes


def test_one_kind_of_layer_has_contiguous_pages():
    specs = [KvSpec(2, 64, 32)] * 3
    arena = Arena(Layout.fitting(specs, torch.half), specs, 5, torch.device("cpu"))
    assert all(
        pages.is_contiguous() and pages.shape[:3] == (5, PAGE_TOKENS, 2) for each in arena.layers for pages in each
    )


@pytest.mark.parametrize("seed", range(40))
def test_no_two_tensors_overlap_in_blocks_of_their_own(seed):
    """Also on a rank that has fewer heads than the one that the layout is made for."""
    rng = random.Random(seed)
    kinds = [(rng.choice([0, 1, 2, 4]), rng.randint(1, 9), rng.randint(1, 9), rng.choice([None, 5, 40])) for _ in "abc"]
    layers = [(2, 3, 3, None), *rng.choices([*kinds, rng.randint(2, 30)], k=rng.randint(0, 12))]

    def specs(fewer):
        return [
            delta_net(2 - fewer, each, each)
            if isinstance(each, int)
            else KvSpec(each[0] - fewer * (each[0] > 1), *each[1:])
            for each in layers
        ]

    layout = Layout.fitting(specs(0), torch.half)
    arena = Arena(layout, specs(seed % 2), len(layout.groups), torch.device("cpu"))
    parts = [tensor[arena.group_of[layer]] for layer, tensors in enumerate(arena.layers) for tensor in tensors]
    for mark, part in enumerate(parts):
        part.fill_(mark)
    assert all(
        (part == mark).all() and part.is_contiguous() and not part.data_ptr() % 16 for mark, part in enumerate(parts)
    )
    storages = {part.untyped_storage().data_ptr(): part.untyped_storage().nbytes() for part in parts}
    assert sum(storages.values()) <= len(layout.groups) * layout.block_bytes


@pytest.mark.parametrize("name", ["gemma3", "gemma4_e", "qwen3_5"])
def test_a_tight_cache_that_is_full_of_nan(name, device, monkeypatch):
    """Blocks pass from one kind of layer to another, with steps in flight."""
    model, logits = model_of(name), Logits(monkeypatch, device)
    module = model if device == "cpu" else cast(model, device, torch.bfloat16)
    prompts = prompts_of(31, 47, 140)
    prompts.append(prompts[-1] + prompts[0][:9])
    layout = Layout.fitting(describe(model.config).state_specs(Shard()), module.dtype)
    nbytes = (layout.blocks(160, 32) + 2 * layout.state_blocks) * layout.block_bytes
    with wl.Engine(module, max_batch=4, max_step_tokens=32, kv_cache_bytes=nbytes) as engine:
        with torch.inference_mode():
            for tensors in engine._client.core.runner.arena.layers:
                for tensor in tensors:
                    tensor.fill_(torch.nan)
        states = watch_requests(engine)
        tokens = ids(engine.generate(prompts[:3], NEW, ignore_eos=True, seed=[1, 2, 3]))
        tokens += ids(engine.generate(prompts[3:], NEW, ignore_eos=True, seed=[4]))
        assert states[3].finished.reused_tokens and not pages_held(engine)
    logits.check(model, prompts, tokens)


def test_a_window_lets_a_request_be_longer_than_the_cache():
    model, (prompt,) = model_of("mistral"), prompts_of(150)
    with wl.Engine(model, max_batch=1, max_step_tokens=16, kv_cache_bytes=4 * page_bytes(model)) as engine:
        assert ids(engine.generate([prompt], 20)) == [stock_tokens(model, prompt, 20)]
