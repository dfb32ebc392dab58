"""What the published mixtures hold that a saved tiny model does not."""

import contextlib
import json

import pytest
import torch
from engine_families import config_of, model_of
from engine_helpers import cast, ids, prompts_of
from safetensors.torch import load_file, save_file
from test_engine_families import NEW, SIZES, Logits
from test_engine_local_ranks import local_ranks, results_of
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import warploom as wl
from warploom.formats.packed import format_of
from warploom.models.checkpoint import Checkpoint
from warploom.models.families import describe

UNCONVERTED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


@torch.no_grad()
def save_in_mxfp4(model, folder):
    """With random experts, which the model gets too, by Transformers' own decoding."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(120, 123, shape).byte()
            weight.copy_(convert_moe_packed_tensors(blocks, scales))
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    quantization = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": UNCONVERTED}}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | quantization))


@pytest.mark.parametrize("source", ["checkpoint", "module"])
def test_gpt_oss_in_mxfp4_on_two_ranks(device, tmp_path, monkeypatch, source):
    """Like 2880, its widths are no multiple of 128."""
    model = model_of("gpt_oss", hidden_size=192, intermediate_size=96, num_local_experts=5)
    prompt, logits = prompts_of(70)[0], Logits(monkeypatch, device)
    save_in_mxfp4(model, tmp_path)
    module = model if device == "cpu" else cast(model, device, torch.bfloat16)
    given, options = (tmp_path if source == "checkpoint" else module), SIZES | {"quantize": "mxfp4", "max_batch": 1}
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(wl.Engine(given, group=rank, **options)) for rank in local_ranks(device, 2)]
        tokens = ids([results_of([engine.submit(prompt, NEW, ignore_eos=True, seed=1) for engine in engines])])
        packed = {name.split(".", 3)[-1] for name, weight in engines[0]._model.weights.items() if format_of(weight)}
    assert packed == {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    logits.check(model, [prompt], tokens)


def test_a_predictor_is_ignored_and_fp32_is_kept_only_where_it_is_stored(tmp_path):
    model = model_of("glm4_moe", num_hidden_layers=3)
    router, model.config.num_hidden_layers = model.model.layers[1].mlp.gate, 2
    router.weight.data = router.weight.data.bfloat16()
    router.e_score_correction_bias.add_(1e-4)
    model.save_pretrained(tmp_path)
    source = Checkpoint(str(tmp_path), torch.device("cpu"), torch.bfloat16)
    weight, bias = (source.read(param) for param in source.spec.params() if ".mlp.gate." in param.name)
    assert weight.dtype == torch.bfloat16 and torch.equal(bias, router.e_score_correction_bias)


def test_a_modules_fp32_router_is_read_live(device):
    """Transformers leaves it so in a bf16 model."""
    model, prompts = cast(model_of("glm4_moe"), device, torch.bfloat16), prompts_of(9)
    router = model.model.layers[1].mlp.gate.float()

    def tokens(engine):
        return ids(engine.generate(prompts, NEW, ignore_eos=True))

    with wl.Engine(model, **SIZES) as engine:
        before = tokens(engine)
        router.weight.data.neg_()
        after = tokens(engine)
    router.weight.data = router.weight.data.bfloat16()
    with wl.Engine(model, **SIZES) as engine:
        assert before != after == tokens(engine)


@pytest.mark.parametrize("changes", [{"scoring_func": "softmax"}, {"topk_method": "greedy"}, {"n_group": 5}], ids=str)
def test_other_routing_is_refused(changes):
    with pytest.raises(ValueError, match=f"does not implement {next(iter(changes))}"):
        describe(config_of("glm4_moe", **changes))
