"""Every family against Transformers: past its window, at far positions, ragged, chunked, preempted and from a shared
prefix; by folder and as a module; quantised and sharded.
"""

import contextlib
import copy
import itertools
import json

import pytest
import torch
from engine_families import FAMILIES, SHARDED_ON_A_GPU, config_of, model_of
from engine_helpers import VOCABULARY, cast, ids, loaded, prompts_of, watch_requests
from engine_logits import YARN
from safetensors.torch import save_file
from test_engine_local_ranks import local_ranks, results_of
from torch.nn.utils.rnn import pad_sequence

import warploom as wl
from warploom.engine import runner
from warploom.formats.packed import format_of
from warploom.models import families
from warploom.models.checkpoint import Checkpoint
from warploom.models.weights import blocks
from warploom.ops.sample.choice import unpack

NEW, LONGEST, SLACK = 6, {"cpu": 150, "cuda": 3000}, 32
SIZES = {"max_batch": 4, "max_step_tokens": 64, "kv_cache_bytes": 64 << 20}


class Logits:
    """Those that the engine samples from. They are filed by seed and position, inside any graph."""

    def __init__(self, monkeypatch, device):
        self.seen, sample = torch.zeros(5, LONGEST[device] + SLACK, VOCABULARY, device=device), runner.sample

        def spy(logits, choices, *others):
            if not logits.is_meta:
                rows = unpack(choices)
                self.seen[rows.seed[:, 0], rows.position[:, 0]] = logits.float()
            sample(logits, choices, *others)

        monkeypatch.setattr(runner, "sample", spy)

    def check(self, model, prompts, tokens):
        """In fp32 they are Transformers', and in bf16 within the accuracy rule."""
        found = torch.cat([self.seen[n + 1, len(prompt) :][:NEW] for n, prompt in enumerate(prompts)])
        assert found.argmax(-1).view(-1, NEW).tolist() == tokens
        exact = stock_logits(cast(model, found.device, torch.float32), prompts, tokens)
        if found.is_cpu:
            return torch.testing.assert_close(found, exact, atol=1e-4, rtol=0)
        # A near tie in a router sends a few tokens elsewhere in either, so a mixture is judged by its typical position.
        rank = 0.75 if any("experts" in name for name in model.state_dict()) else 1
        stock = stock_logits(cast(model, found.device, torch.bfloat16), prompts, tokens)
        error, stock_error = ((each - exact).abs().amax(-1).quantile(rank) for each in (found, stock))
        assert error <= 2 * stock_error + exact.abs().max() * torch.finfo(torch.bfloat16).eps / 2 < exact.std()


@torch.no_grad()
def stock_logits(model, prompts, tokens):
    """In one batch, so that LongRoPE takes its long factors for them all."""
    whole = pad_sequence([torch.tensor(prompt + new) for prompt, new in zip(prompts, tokens, strict=True)], True)
    logits = model(whole.to(model.device), use_cache=False).logits.float()
    return torch.cat([row[len(prompt) - 1 :][:NEW] for row, prompt in zip(logits, prompts, strict=True)])


def preempt_once(engine):
    """The newest sequence, when it has two tokens of its own. A full cache would do so at a family's own time."""
    scheduler = engine._client.core.scheduler
    plan = scheduler.plan

    def preempting():
        for newest in scheduler.running[-1:]:
            if newest.length == newest.final_length - NEW + 2 and not newest.preemptions:
                newest.preemptions += 1
                scheduler.requeue(newest)
                admit, scheduler._admit = scheduler._admit, lambda chunks: False  # as in any step that preempts
                step, scheduler._admit = plan(), admit
                return step
        return plan()

    scheduler.plan = preempting


def test_every_family_has_a_tiny_model():
    configs = [config_of(name) for name in FAMILIES]
    assert {each.model_type for config in configs for each in (config, config.get_text_config())} == {
        *families.FAMILIES
    }


@pytest.mark.parametrize("name", FAMILIES)
def test_a_folder_gives_transformers_logits(name, device, tmp_path, monkeypatch):
    (model := model_of(name)).save_pretrained(tmp_path)
    prompts, fallbacks = prompts_of(1, 29, LONGEST[device]), wl.stats().fallbacks
    prompts.append(prompts[-1] + prompts[1][:9])
    logits = Logits(monkeypatch, device)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
        engine = wl.Engine(tmp_path, **SIZES)
    with engine:
        states = watch_requests(engine)
        preempt_once(engine)
        tokens = ids(engine.generate(prompts[:3], NEW, ignore_eos=True, seed=[1, 2, 3]))
        tokens += ids(engine.generate(prompts[3:], NEW, ignore_eos=True, seed=[4]))
        assert bool(engine._client.core.runner.graphs) == (device == "cuda")
    assert states[2].finished.preemptions and states[3].finished.reused_tokens
    assert wl.stats().fallbacks == fallbacks
    logits.check(model, prompts, tokens)


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in FAMILIES),
        *(pytest.param(n, "cuda", marks=pytest.mark.gpu) for n in SHARDED_ON_A_GPU),
    ],
)
def test_a_module_quantised_and_sharded(name, device, monkeypatch):
    """On the CPU, three ranks get unequal shares, and two of them have the same KV head."""
    model, prompts, logits = model_of(name), prompts_of(3, 70), Logits(monkeypatch, device)
    module, count = (model, 3) if device == "cpu" else (cast(model, device, torch.bfloat16), 2)
    with contextlib.ExitStack() as stack:
        options = SIZES | {"quantize": "w8a16", "max_batch": 2}
        engines = [stack.enter_context(wl.Engine(module, group=rank, **options)) for rank in local_ranks(device, count)]
        calls = itertools.product(engines, enumerate(prompts, 1))
        requests = [engine.submit(prompt, NEW, ignore_eos=True, seed=seed) for engine, (seed, prompt) in calls]
        tokens = ids(results_of(requests[n :: len(prompts)]) for n in range(len(prompts)))
        spec, weights, _ = engines[0]._model
        assert all(map(format_of, blocks(*(weights[param.name] for param in spec.params() if param.quantizable))))
    logits.check(model, prompts, tokens)


@pytest.mark.parametrize("context", [64, 65])
def test_long_rope_goes_by_max_context(context, monkeypatch):
    """The original length is 64. Transformers goes by the longest sequence that it is given."""
    model, prompts, logits = model_of("phi3"), prompts_of(context - NEW), Logits(monkeypatch, "cpu")
    model(torch.zeros(1, 70, dtype=torch.long))  # which leaves the long factors in the module
    with wl.Engine(model, max_context=context, **SIZES) as engine:
        logits.check(model, prompts, ids(engine.generate(prompts, NEW, ignore_eos=True, seed=[1])))


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gemma4_unified", "glm4", "gpt_oss", "deepseek_v3"])
def test_a_family_that_overflows_never_runs_in_fp16(name, tmp_path):
    (model := model_of(name).half()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=rf"{name} in torch\.float16, in which it overflows"):
        wl.Engine(model)
    assert Checkpoint(str(tmp_path), torch.device("cuda")).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma2", {"hidden_activation": "tanh"}, "hidden_activation 'tanh'"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
        ("gemma4_e", {"vocab_size_per_layer_input": 500}, "vocab_size_per_layer_input 500"),
        ("gemma4_e", {"num_kv_shared_layers": 3}, "num_kv_shared_layers 3"),
        ("gemma4_moe", {"use_bidirectional_attention": "all"}, "is_causal=False"),
        ("gemma4_moe", {"per_layer_config": {1: {"intermediate_size": 8}}}, "per_layer_config of 'intermediate_size'"),
        ("granite", {"sliding_window": 8}, "sliding_window 8 in a Granite"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ("ministral3", {"is_causal": False}, "is_causal=False"),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused(name, changes, message):
    with pytest.raises(ValueError, match=message):
        families.describe(config_of(name, **copy.deepcopy(changes)))


def test_a_rope_scaling_that_transformers_would_drop_is_refused():
    (config := config_of("olmo3")).rope_parameters.update(YARN)  # as Transformers 5.3 saved it
    with pytest.raises(ValueError, match="rope_type 'yarn' outside a layer type"):
        families.describe(config)


def test_a_constant_that_differs_from_the_configurations_is_refused():
    (model := model_of("granite")).model.layers[1].residual_multiplier = 1.0
    with pytest.raises(ValueError, match=r"layers\.1\.residual_multiplier = 1\.0, where the configuration has 0\.22"):
        wl.Engine(model)


def test_a_buffer_that_is_a_weight_is_watched():
    with wl.Engine(model := model_of("gemma4_unified"), **SIZES) as engine:
        model.model.language_model.layers[0].layer_scalar = torch.ones(1)
        with pytest.raises(RuntimeError, match="layer_scalar has been moved or replaced"):
            engine.submit([1], 1)


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", "model.language_model.model."])
def test_a_multimodal_checkpoints_unused_weights_are_passed_over(prefix, tmp_path):
    """Gemma 4's has keys and values for the layers that read another's."""
    (model := model_of("gemma4_e")).config.save_pretrained(tmp_path)
    text = model.model.language_model.state_dict()
    unused = {
        f"{prefix}layers.3.self_attn.k_proj.weight": torch.ones(1),
        "model.vision_tower.norm.weight": torch.ones(1),
    }
    save_file({prefix + name: values for name, values in text.items()} | unused, tmp_path / "model.safetensors")
    torch.testing.assert_close(loaded(tmp_path).weights, loaded(model).weights, atol=0, rtol=0)


def test_ministral_as_it_is_published(tmp_path):
    published = config_of("ministral").to_dict() | {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(published))
    assert [layer.mixer.window for layer in Checkpoint(str(tmp_path)).spec.layers] == [24, None]
