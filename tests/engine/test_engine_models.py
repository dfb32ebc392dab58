"""Each architecture against Transformers, and the steps that run it."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engine_helpers import (
    DEVICES,
    LateQueue,
    engine_for,
    ids,
    loaded,
    only_replays,
    pages_held,
    prompts_of,
    stock_tokens,
    tiny,
    watch_requests,
)
from engine_logits import (
    MODELS,
    NEW,
    PROMPTS,
    VARIANTS,
    YARN,
    assert_within_contract,
    generate_with_logits,
    model_of,
    stock_logits,
)

import warploom as wl
from warploom.engine import runner
from warploom.engine.startup import kernels_for
from warploom.models.checkpoint import Checkpoint
from warploom.models.families import describe
from warploom.runtime.compiler import compile_kernel
from warploom.runtime.target import H100


@pytest.mark.parametrize("name", MODELS | VARIANTS)
def test_fp32_logits_equal_transformers(name, monkeypatch):
    model = model_of(name)
    tokens, logits, _ = generate_with_logits(model, monkeypatch)
    torch.testing.assert_close(logits, stock_logits(model, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_bf16_logits_are_within_the_contract(name, device, monkeypatch):
    assert_within_contract(model_of(name), device, torch.bfloat16, monkeypatch)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_activations_as_large_as_real_models_have(name, dtype, device, monkeypatch):
    kind, options = MODELS[name]
    model = tiny(kind, **options | {"tie_word_embeddings": False})
    with torch.no_grad():
        model.model.embed_tokens.weight.mul_(5000)[::2, 7] = 26000
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight *= 300
            layer.mlp.down_proj.weight *= 300
    assert_within_contract(model, device, dtype, monkeypatch)


@pytest.mark.parametrize("device", DEVICES)
def test_preemption_loses_nothing(device, monkeypatch):
    *_, states = assert_within_contract(model_of("llama"), device, torch.bfloat16, monkeypatch, pages=7)
    assert sum(state.finished.preemptions for state in states)


def test_the_host_runs_a_step_ahead_of_a_device_that_is_as_late_as_can_be():
    model = tiny()
    wanted = [stock_tokens(model, prompt, NEW) for prompt in PROMPTS]
    stops = [tokens[3 + 3 * n] for n, tokens in enumerate(wanted[:3])]
    wanted = [tokens[: next((at + 1 for at, t in enumerate(tokens) if t in stops), NEW)] for tokens in wanted]
    with engine_for(model, pages=8, max_step_tokens=20) as engine:
        queue = engine._client.core.runner.queue = LateQueue()
        engine._client.core.runner.graphs = (
            engine._client.core.runner.programs()
        )  # of fixed sizes, as captured ones are
        for _ in range(2):
            assert ids(engine.generate(PROMPTS, NEW, stop_token_ids=stops)) == wanted
        assert queue.most_marks == 2 and not pages_held(engine)


def test_a_seed_gives_the_same_tokens_whatever_else_happens():
    model, options = tiny(), {"max_new_tokens": 18, "temperature": 1.3, "top_k": 100, "top_p": 0.95}
    with engine_for(model, max_step_tokens=128) as engine:
        alone = [engine.submit(prompt, seed=n, **options).result().token_ids for n, prompt in enumerate(PROMPTS)]
        assert len({tuple(tokens) for tokens in ids(engine.generate(PROMPTS[1:2] * 3, **options))}) == 3
        assert engine.generate(PROMPTS[:1], seed=99, **options)[0].token_ids != alone[0]
        assert ids(engine.generate(PROMPTS[:2], 9, 2.0, top_k=1)) == ids(engine.generate(PROMPTS[:2], 9))
    with engine_for(model, pages=7, max_step_tokens=13) as engine:
        states = watch_requests(engine)
        assert ids(engine.generate(PROMPTS, seed=range(5), **options)) == alone
        assert sum(state.finished.preemptions for state in states)


def test_the_head_sees_only_rows_that_sample():
    with engine_for(tiny()) as engine:
        decoder, rows = engine._client.core.runner.decoder, []
        head = decoder.head
        decoder.head = lambda hidden, out: (rows.append(len(hidden)), head(hidden))[1]
        engine.generate(prompts_of(200), 2)
    assert rows == [1, 1]


def test_the_weights_are_shared_and_the_model_is_left_as_it_was():
    model = tiny()
    state, before = copy.deepcopy(model.state_dict()), stock_tokens(model, PROMPTS[0], 5)
    with engine_for(model) as engine:
        assert ids(engine.generate(PROMPTS[:1], 5)) == [before] == [stock_tokens(model, PROMPTS[0], 5)]
        torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
        model.load_state_dict({name: values.flip(0) for name, values in state.items()})  # cached pages are now stale
        assert ids(engine.generate(PROMPTS[:1], 5)) == [stock_tokens(model, PROMPTS[0], 5)] != [before]
        model.double()
        with pytest.raises(RuntimeError, match=r"embed_tokens\.weight has been moved or replaced"):
            engine.generate(PROMPTS[:1], 5)


def test_yarn_extends_the_context_that_the_configuration_leaves_alone():
    model, (prompt,) = tiny("qwen2", max_position_embeddings=64, rope_parameters=YARN), prompts_of(250)
    with engine_for(model) as engine:
        assert ids(engine.generate([prompt], 6)) == [stock_tokens(model, prompt, 6)]
        with pytest.raises(ValueError, match="context is 256"):
            engine.generate([prompt], 7)


def test_no_global_precision_setting_changes_the_rope_tables():
    model = tiny(max_position_embeddings=4096, rope_parameters=YARN)
    cos, sin = model.model.rotary_emb(torch.empty(0), torch.arange(4096)[None])
    try:
        torch.set_float32_matmul_precision("medium"), torch.set_default_dtype(torch.bfloat16)
        with torch.autocast("cpu"):
            rope = describe(model.config).layers[0].rope.tables(4096, model.device)
    finally:
        torch.set_float32_matmul_precision("highest"), torch.set_default_dtype(torch.float32)
    assert rope.cos.equal(cos[0, :, :32]) and rope.sin.equal(sin[0, :, :32])


@pytest.mark.parametrize(
    "stored, named, wanted",
    [
        (torch.float32, True, torch.bfloat16),
        (torch.float32, False, torch.bfloat16),
        (torch.bfloat16, False, torch.bfloat16),
        (torch.float16, True, torch.float16),
        (torch.float16, False, torch.float16),
    ],
)
def test_only_an_fp16_checkpoint_loads_in_fp16(stored, named, wanted, tmp_path):
    (model := tiny().to(stored)).save_pretrained(tmp_path)
    model.config.dtype = stored if named else None
    model.config.save_pretrained(tmp_path)
    assert Checkpoint(str(tmp_path), torch.device("cuda")).dtype == wanted
    assert Checkpoint(str(tmp_path), torch.device("cpu")).dtype == torch.float32


def test_a_window_that_is_set_after_loading():
    model = model_of("qwen2")
    model.config.sliding_window = 4
    with engine_for(model) as engine:
        assert ids(engine.generate(PROMPTS[2:3], 4)) == [stock_tokens(model, PROMPTS[2], 4)]


def test_a_model_and_engine_made_in_inference_mode():
    with torch.inference_mode():
        model = tiny()
        engine, wanted = engine_for(model, prefix_cache=False), stock_tokens(model, PROMPTS[0], 3)
    states = watch_requests(engine)
    assert ids(engine.generate(PROMPTS[:1] * 2, 3)) == [wanted] * 2
    assert not any(state.finished.reused_tokens for state in states)
    engine.close()


def test_a_folder_of_safetensors(tmp_path):
    model = model_of("qwen2")
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    with wl.Engine(tmp_path, max_batch=1, max_step_tokens=16) as engine:
        (result,) = engine.generate(PROMPTS[2:3], 1)
        assert (result.token_ids, result.text) == (stock_tokens(model, PROMPTS[2], 1), None)
        with pytest.raises(ValueError, match=r"prompts\[0\] is text, which needs a tokenizer.*no tokenizer"):
            engine.generate(["hello"])


def test_the_samplers_are_among_the_kernels_found_ahead_and_compile_cleanly():
    sizes, found = runner.Sizes(blocks=8, context=128, max_batch=1, max_step_tokens=1), []
    for dtype, vocabulary, name in (torch.bfloat16, 512, "adjust_rows"), (torch.float16, 509, "score_rows"):
        model = loaded(tiny(vocab_size=vocabulary).to(dtype))
        found += [k for k in kernels_for(model, sizes, H100) if k.name in ("sample_rows", name)]
    assert len(found) == 4
    with ThreadPoolExecutor(2) as pool:
        for compiled in pool.map(compile_kernel, found):
            assert "registers" in compiled.log and "warning" not in compiled.log and not compiled.defects


@pytest.mark.gpu
def test_after_warm_up_steps_only_replay_graphs_and_memory_is_flat():
    model = model_of("llama").to("cuda", torch.bfloat16)
    with engine_for(model, pages=24, max_batch=8, max_step_tokens=256) as engine, only_replays(engine):
        gc.collect()
        before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        prompts, options = prompts_of(*range(1, 240, 3)), {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "seed": 1}
        assert [len(tokens) for tokens in ids(engine.generate(prompts, 12, **options))] == [12] * len(prompts)
        assert ids(engine.generate(PROMPTS[1:2], 12, **options)) == ids(engine.generate(PROMPTS[1:2], 12, **options))
        assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before
        assert not pages_held(engine)
    assert torch.cuda.memory_allocated() < before[0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("batch", [1, 32])
def test_five_launches_a_layer(name, batch):
    with engine_for(model_of(name).to("cuda", torch.bfloat16), max_batch=batch) as engine, torch.inference_mode():
        before = wl.stats().launches
        engine._client.core.runner.programs()[runner.DECODE, batch]()
        assert wl.stats().launches - before == 2 * 5 + 2  # and the head and the sampler


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::warploom.FallbackWarning")
def test_fp32_on_a_gpu_runs_the_references_without_graphs(monkeypatch):
    monkeypatch.delenv("WARPLOOM_STRICT", raising=False)
    model = tiny().cuda()
    with engine_for(model) as engine:
        assert not engine._client.core.runner.graphs
        assert ids(engine.generate(PROMPTS[:2], 5)) == [stock_tokens(model, prompt, 5) for prompt in PROMPTS[:2]]
