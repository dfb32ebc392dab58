"""`dtype`, `revision` and `max_context`, in the engine and its command."""

import json
import shutil

import huggingface_hub.constants
import pytest
import torch
from engine_helpers import CONTEXT, engine_for, ids, stock_tokens, tiny
from engine_tokenizers import byte_level

import warploom as wl
from warploom.cli import REFUSED, main

SMALL = {"max_batch": 1, "max_step_tokens": 64}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny()
    model.generation_config.max_new_tokens = 5
    model.save_pretrained(path := tmp_path_factory.mktemp("model"), max_shard_size="1MB")
    byte_level().save_pretrained(path)
    return path


@pytest.fixture
def name(folder, tmp_path, monkeypatch):
    """A repository in an offline cache. It has only the branch `old`, so a file sought in `main` is missed."""
    repository, commit = tmp_path / "models--us--tiny", "0" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "old").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return "us/tiny"


def test_every_file_comes_from_the_revision(name, capsys):
    expected = stock_tokens(tiny(), byte_level().encode("the end"), 5)
    with wl.Engine(name, revision="old", **SMALL) as engine:
        assert ids(engine.generate(["the end"])) == [expected]
    assert main(["generate", name, "--revision", "old", "--prompt", "the end", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["token_ids"] == expected
    with pytest.raises(OSError, match="couldn't find them in the cached files"):
        wl.Engine(name, revision="new")


@pytest.mark.parametrize("dtype", [torch.bfloat16, "float16"])
def test_a_folder_loads_in_the_dtype(folder, dtype):
    with wl.Engine(folder, dtype=dtype, **SMALL) as engine:
        (found,) = {weight.dtype for weight in engine._model.weights.values()}
    assert dtype in (found, str(found).removeprefix("torch."))


@pytest.mark.parametrize(
    ("loaded", "options", "error", "message"),
    [
        (False, {"dtype": torch.int8}, ValueError, "dtype is 'int8', but must be one of bfloat16"),
        (False, {"revision": 1}, TypeError, "revision must be a string"),
        (False, {"revision": "old"}, ValueError, "revision is 'old', but .* is a folder"),
        (False, {"max_context": CONTEXT + 1}, ValueError, "max_context is 257, but the model's context is 256"),
        (False, {"max_context": 1}, ValueError, "max_context"),
        (False, {"max_context": 64.5}, TypeError, "max_context"),
        (True, {"revision": "old"}, ValueError, "revision is 'old', but the model is loaded"),
        (True, {"dtype": "bfloat16"}, ValueError, "dtype is torch.bfloat16, but the model is loaded in torch.float32"),
    ],
)
def test_bad_options(folder, loaded, options, error, message):
    with pytest.raises(error, match=message):
        wl.Engine(tiny() if loaded else folder, **options)


def test_max_context_limits_requests_and_the_default_cache(folder, capsys):
    with wl.Engine(tiny(), dtype=torch.float32, max_context=40, **SMALL) as engine:
        assert engine._client.core.runner.sizes.blocks == 3
        assert len(engine.submit([1] * 30, None).result().token_ids) == 10
        with pytest.raises(ValueError, match="max_context is 40 tokens"):
            engine.submit([1] * 30, 11)
    assert main(["generate", str(folder), "--max-context", "4"]) == REFUSED
    assert "4 tokens" in (printed := capsys.readouterr().err) and "Loading" not in printed


def test_a_call_and_a_return_end_a_turn_of_gpt_oss_and_the_end_of_a_channel_does_not():
    """As in its first checkpoints, only <|return|> is listed."""
    tokenizer, names = byte_level(), ["<|end|>", "<|call|>", "<|return|>"]
    tokenizer.add_special_tokens({"eos_token": names[-1], "additional_special_tokens": names[:-1]})
    reasons = []
    for token in tokenizer.convert_tokens_to_ids(names):
        model = tiny(num_hidden_layers=1)
        head, (first,) = model.lm_head.weight.data, stock_tokens(model, [1], 1)
        head[token] = 2 * head[first]
        with engine_for(model, tokenizer=tokenizer) as engine:
            (result,) = engine.generate([[1]], 1)
        assert result.token_ids == [token]
        reasons.append(result.finish_reason)
    assert reasons == ["length", "stop", "stop"]
