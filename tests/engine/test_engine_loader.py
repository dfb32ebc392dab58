"""Families' specs, the two sources of weights, and a rank's parts."""

import json
from itertools import chain

import pytest
import torch
import transformers
from engine_helpers import engine_for, ids, loaded, stock_tokens, tiny
from engine_logits import PROMPTS, model_of
from safetensors.torch import load_file, save_file

from warploom.models.families import FAMILIES, describe
from warploom.models.shard import Columns, KvHeads, QueryHeads, Shard, Vocabulary

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def storages(weights):
    return {weight.untyped_storage().data_ptr(): weight.untyped_storage().nbytes() for weight in weights}


def test_a_field_that_a_family_does_not_know_must_have_its_default(monkeypatch):
    llama = FAMILIES["llama"]
    monkeypatch.setitem(FAMILIES, "llama", llama._replace(fields=llama.fields - {"mlp_bias"}))
    harmless = {"attention_dropout": 0.1, "pretraining_tp": 2, "is_llama_config": True, "unsloth_fixed": True}
    assert describe(transformers.LlamaConfig(**harmless)) == describe(transformers.LlamaConfig())
    with pytest.raises(ValueError, match="does not implement mlp_bias=True"):
        describe(transformers.LlamaConfig(mlp_bias=True))


def test_kv_heads_must_divide_the_heads():
    with pytest.raises(ValueError, match="num_key_value_heads 5, which does not divide num_attention_heads 32"):
        describe(transformers.LlamaConfig(num_key_value_heads=5))


def test_a_module_runs_with_the_constants_and_biases_that_it_has():
    model = tiny("qwen3_moe", **EXPERTS, attention_bias=True)
    wanted, layer = describe(model.config), model.model.layers[1]
    model.config.update({"rms_norm_eps": 1.0, "num_experts_per_tok": 3})  # too late to have any effect
    assert loaded(model).spec == wanted
    layer.input_layernorm.variance_epsilon, layer.self_attn.scaling, layer.self_attn.v_proj.bias = 1.0, 1.0, None
    layer.mlp.gate.top_k, layer.mlp.gate.norm_topk_prob = 1, True
    model.lm_head.bias = torch.nn.Parameter(torch.randn(model.config.vocab_size))
    with engine_for(model) as engine:
        assert ids(engine.generate(PROMPTS[2:3], 8)) == [stock_tokens(model, PROMPTS[2], 8)]
    assert loaded(model, 1, 2, "w8a16").spec == loaded(model).spec


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(factor, tmp_path):
    tiny(num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(tmp_path)
    stored = {key: values.clone() for key, values in load_file(tmp_path / "model.safetensors").items()}
    save_file(stored | {HEAD: stored[EMBEDDING] * factor}, tmp_path / "model.safetensors")
    weights = loaded(tmp_path).weights
    assert weights[HEAD].equal(stored[EMBEDDING] * factor)
    assert len(storages([weights[HEAD], weights[EMBEDDING]])) == factor


def test_files_that_transformers_would_read_are_not_passed_over(tmp_path):
    tiny(num_hidden_layers=1).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    tuned = {key: -values for key, values in load_file(tmp_path / "model.safetensors").items()}
    save_file(tuned, tmp_path / "tuned.safetensors")
    for file, error in ("../tuned.safetensors", ValueError), ("absent.safetensors", OSError):
        (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": file}))
        with pytest.raises(error, match=file):
            loaded(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": "tuned.safetensors"}))
    torch.testing.assert_close(loaded(tmp_path).weights, tuned, atol=0, rtol=0)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="PEFT adapter"):
        loaded(tmp_path)


@pytest.mark.parametrize("heads, kv_heads", [(32, 8), (28, 4), (9, 3), (14, 2), (8, 1), (12, 12)])
def test_the_shards_cover_the_model_once(heads, kv_heads):
    kv = KvHeads(kv_heads, kv_heads)
    queries = QueryHeads(heads, heads, kv)
    for count in range(2, 9):
        shards = [Shard(rank, count) for rank in range(count)]
        for split in queries, *map(Columns, (14336, 200, 9)), *map(Vocabulary, (151936, 515, 9)):
            parts = list(map(split.part, shards))
            assert [*chain(*parts)] == list(range(split.size))
            if isinstance(split, Columns):
                assert all(part and (part.start % 8 == 0 or split.size < 8 * count) for part in parts)
        for shard in shards:
            own, own_kv = queries.part(shard), kv.part(shard)
            assert 1 <= len(own_kv) <= len(kv.part(shards[0]))
            assert [head // (heads // kv_heads) for head in own] == sorted([*own_kv] * (len(own) // len(own_kv)))


def test_impossible_splits_are_named():
    with pytest.raises(ValueError, match="5 ranks, but the model's num_attention_heads is 4"):
        loaded(tiny(), 0, 5)
    with pytest.raises(ValueError, match="intermediate_size is 2"):
        loaded(tiny(intermediate_size=2), 0, 3)


def test_a_shard_is_views_or_else_copies_of_its_part_alone(tmp_path):
    (model := model_of("llama")).save_pretrained(tmp_path)
    assert storages(loaded(model, 1, 2).weights.values()) == (whole := storages(model.parameters()))
    everywhere = sum(weight.nbytes for name, weight in model.named_parameters() if "proj" not in name)
    copied = storages(loaded(tmp_path, 1, 2).weights.values())
    assert sum(copied.values()) == (sum(whole.values()) + everywhere) / 2
