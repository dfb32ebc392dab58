"""Bad requests, bad settings, and models that the engine would run wrongly."""

import math

import pytest
import torch
import transformers
from engine_helpers import CONTEXT, VOCABULARY, engine_for, real_tokenizer, stock_tokens, tiny, watch_requests
from safetensors.torch import load_file, save_file

import warploom as wl
from warploom.models.live import LiveModule

BAD_REQUESTS = [
    ({"prompts": [[1], []]}, ValueError, r"prompts\[1\] is empty"),
    ({"prompts": [""]}, ValueError, r"prompts\[0\] is empty"),
    ({"prompts": "hello"}, TypeError, "prompts must be a list"),
    ({"prompts": [1, 2]}, TypeError, r"prompts\[0\] must be a list of token ids, or a string"),
    ({"prompts": [b"ab"]}, TypeError, "not bytes"),
    ({"prompts": [[1, VOCABULARY]]}, ValueError, r"prompts\[0\]\[1\] is 512, but must be from 0 to 511"),
    ({"prompts": [[-1]]}, ValueError, "is -1"),
    ({"prompts": [[2**70]]}, ValueError, "from 0 to 511"),
    ({"prompts": [[1.0]]}, TypeError, "whole number, not float"),
    ({"prompts": [[{"role": "user"}]]}, TypeError, "not dict"),
    ({"prompts": ["strawberry"]}, ValueError, "from 0 to 511"),
    ({"prompts": ["a\ud800"]}, ValueError, "not valid Unicode"),
    ({"prompts": ["a" * 10**6]}, ValueError, "1000000 characters, too many"),
    ({"prompts": [[1] * 250], "max_new_tokens": 7}, ValueError, "250 tokens.* 7, but the model's context is 256"),
    ({"max_new_tokens": 0}, ValueError, "max_new_tokens is 0"),
    ({"max_new_tokens": 2.5}, TypeError, "max_new_tokens"),
    *(({"temperature": value}, ValueError, "temperature") for value in (-1, math.nan, math.inf)),
    ({"temperature": "hot"}, TypeError, "temperature"),
    *(({"top_p": value}, ValueError, "top_p") for value in (0, 1.1, math.nan)),
    *(({"repetition_penalty": value}, ValueError, "repetition_penalty") for value in (0, -1, math.nan, math.inf)),
    ({"typical_p": 0.1}, ValueError, "does not implement typical_p"),
    ({"temprature": None}, TypeError, "unexpected keyword argument 'temprature'"),
    ({"top_k": 0}, ValueError, "top_k is 0"),
    ({"top_k": True}, TypeError, "top_k"),
    *(({"seed": value}, ValueError, "seed") for value in (-1, 2**64, [1, 2])),
    ({"seed": 1.5}, TypeError, "seed"),
    ({"stop": ["a", ""]}, ValueError, "empty string"),
    ({"stop": "<|im_start|>user"}, ValueError, r"special token <\|im_start\|> can be a stop only alone"),
    ({"stop": [3]}, TypeError, "stop_token_ids"),
    ({"stop_token_ids": [VOCABULARY]}, ValueError, "stop_token_ids"),
    ({"ignore_eos": "yes"}, TypeError, "ignore_eos"),
]


def test_bad_requests_are_refused_at_submission_and_disturb_no_other():
    model = tiny()
    with engine_for(model, tokenizer=real_tokenizer()) as engine:
        good, states = engine.submit([5, 6], 10), watch_requests(engine)
        for options, kind, message in BAD_REQUESTS:
            with pytest.raises(kind, match=message):
                engine.generate(**{"prompts": [[1]], "max_new_tokens": 2} | options)
        assert not states and good.result().token_ids == stock_tokens(model, [5, 6], 10)
        assert engine.generate([[1]], 2, 10**400, top_k=10**30)[0].finish_reason == "length"


@pytest.mark.parametrize("pages, room, message", [(2, 32, "kv_cache_bytes holds 32"), (16, CONTEXT, "context is 256")])
def test_a_request_may_fill_the_cache_or_the_context_exactly(pages, room, message):
    model, prompt = tiny(), list(range(room - 4))
    with engine_for(model, pages) as engine:
        assert engine.submit(prompt, 4).result().token_ids == stock_tokens(model, prompt, 4)
        with pytest.raises(ValueError, match=message):
            engine.submit(prompt, 5)


@pytest.mark.parametrize(
    "options, kind, message",
    [
        ({"group": object()}, ValueError, "group must be None, a process group or a wl.Communicator"),
        ({"quantize": "int4"}, ValueError, "quantize is 'int4'.*w8a16"),
        ({"max_batch": 0}, ValueError, "max_batch is 0"),
        ({"max_batch": 10**9}, ValueError, "from 1 to 1024"),
        ({"max_step_tokens": 8}, ValueError, "at least max_batch"),
        ({"kv_cache_bytes": 4}, ValueError, "32768 bytes each"),
        ({"kv_cache_bytes": 2**50}, ValueError, "kv_cache_bytes.*room for at most"),
        ({"kv_cache_bytes": 4e9}, TypeError, "kv_cache_bytes"),
        ({"tokenizer": "gpt2"}, TypeError, "tokenizer"),
    ],
)
def test_bad_settings(options, kind, message):
    with pytest.raises(kind, match=message):
        wl.Engine(tiny(), **options)


def changed(change):
    model = tiny()
    change(model, model.model.layers[1])
    return model


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))


BAD_MODELS = {
    "GemmaForCausalLM": lambda: tiny("gemma"),
    "LlamaModel": lambda: tiny().model,
    "rope_type 'dynamic'": lambda: tiny(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}),
    "partial_rotary_factor": lambda: tiny(partial_rotary_factor=0.5),
    "hidden_act 'tanh'": lambda: tiny(hidden_act="tanh"),
    "is_causal": lambda: tiny(is_causal=False),
    "quantization_config": lambda: changed(lambda model, _: setattr(model.config, "quantization_config", {"bits": 4})),
    r"lora.* at model\.layers\.0\.self_attn\.q_proj": lambda: with_lora(tiny()).get_base_model(),
    "PeftModel: pass model.merge_and_unload": lambda: with_lora(tiny()),
    "sliding_window 8 in a Llama": lambda: tiny(sliding_window=8),
    "attention_chunk_size": lambda: tiny(attention_chunk_size=8),
    "layer_types 'sliding_attention'": lambda: tiny("qwen2", layer_types=["sliding_attention", "full_attention"]),
    "layer_types 'full_attention'": lambda: tiny("mistral", layer_types=["sliding_attention", "full_attention"]),
    "rope_parameters": lambda: changed(lambda model, _: model.config.rope_parameters.update(rope_theta=5e4)),
    "rotary_emb": lambda: changed(lambda model, _: model.model.rotary_emb.inv_freq.div_(2)),
    "forward on the model": lambda: changed(lambda model, _: (setattr(model, "forward", abs), wl.optimize(model))),
    r"ReLU at model\.layers\.1\.mlp\.act_fn": lambda: changed(lambda _, at: setattr(at.mlp, "act_fn", torch.nn.ReLU())),
    r"nothing at model\.layers\.1": lambda: changed(lambda model, _: model.model.layers.pop(1)),
    r"hook or replaced forward on model\.layers\.1": lambda: changed(lambda _, at: at.register_forward_hook(print)),
    r"forward on model\.layers\.1\.mlp": lambda: changed(lambda _, at: setattr(at.mlp, "forward", abs)),
    "one dtype and one device": lambda: changed(lambda _, at: at.half()),
    "on meta": lambda: tiny().to("meta"),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_what_is_not_implemented_is_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        wl.Engine(BAD_MODELS[message]())


LATER_CHANGES = {
    r"a part of model\.layers\.0\.self_attn": with_lora,
    "a part of the model": lambda model: setattr(model, "lm_head", torch.nn.Linear(128, VOCABULARY)),
    r"lm_head\.bias": lambda model: setattr(model.lm_head, "bias", torch.nn.Parameter(torch.ones(VOCABULARY))),
    "lm_head has got a hook or another forward": lambda model: setattr(model.lm_head, "forward", abs),
    r"model\.norm has got a hook": lambda model: model.model.norm.register_forward_pre_hook([].append),
}


@pytest.mark.parametrize("message", LATER_CHANGES)
def test_a_model_that_is_changed_later_never_gives_its_old_answer(message):
    with engine_for(model := tiny()) as engine:
        LATER_CHANGES[message](model)
        with pytest.raises(RuntimeError, match=message):
            engine.submit([1], 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_frequencies_that_a_cast_has_rounded_are_taken(dtype):
    LiveModule(tiny(rope_parameters={"rope_type": "default", "rope_theta": 1e8}).to(dtype))


def test_a_model_that_has_recorded_outputs_or_been_optimised_is_taken():
    model = tiny()
    model(torch.tensor([[1]]), output_hidden_states=True)
    wanted = stock_tokens(model, [1], 3)
    wl.optimize(model)
    with engine_for(model) as engine:
        assert engine.submit([1], 3).result().token_ids == wanted


def test_bad_folders(tmp_path):
    with pytest.raises(TypeError, match="not NoneType"):
        wl.Engine(None)
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        wl.Engine(tmp_path)
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="model_type 'gpt2'"):
        wl.Engine(tmp_path)
    tiny().model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="LlamaModel"):
        wl.Engine(tmp_path)
    tiny().save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    weights = {name: values.clone() for name, values in load_file(path).items()}
    save_file(weights | {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}, path)
    with pytest.raises(ValueError, match=r"up_proj\.weight_scale"):
        wl.Engine(tmp_path)
    save_file({name: values for name, values in weights.items() if "lm_head" not in name}, path)
    with pytest.raises(ValueError, match=r"lacks 1 .*lm_head\.weight"):
        wl.Engine(tmp_path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="cannot load the weights"):
        wl.Engine(tmp_path)
