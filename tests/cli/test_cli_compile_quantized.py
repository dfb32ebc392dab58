"""`warploom compile --quantize`, which has no weights, against tiny models that are really quantised."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
import transformers

import warploom as wl
from warploom.bench import models, precompile
from warploom.cli import main
from warploom.formats import rowwise
from warploom.formats.schemes import SCHEMES
from warploom.patching.generation import LONG_ANSWER
from warploom.runtime.plan import dry_run
from warploom.runtime.settings import settings
from warploom.runtime.target import H100
from warploom.torch_private.inductor import interpreted

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {**SIZES, "vocab_size": 96, "num_key_value_heads": 1}
TINY = {
    # Its tied head stays in 16 bits, only an uncompiled prompt has a bare product, and its last group is short.
    "qwen2": (transformers.Qwen2ForCausalLM, {**DECODER, "intermediate_size": 136, "tie_word_embeddings": True}),
    # Transposed weights with biases.
    "gpt2": (transformers.GPT2LMHeadModel, {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 97}),
    "mixtral": (transformers.MixtralForCausalLM, {**DECODER, "num_local_experts": 4}),
}
CASES = [("qwen2", "w4a16"), ("gpt2", "w8a8"), ("mixtral", "fp8")]
RESNET = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "num_labels": 16, "image_size": 16}


def save(name, folder):
    torch.manual_seed(0)
    model_class, sizes = TINY[name]
    model_class(model_class.config_class(**sizes)).save_pretrained(folder)
    return models.find(str(folder), None)


@torch.no_grad()
def serve(folder, scheme, device):
    """At other sizes than the command traces. A long answer's prompt runs uncompiled, and a short one's compiled."""
    checkpoint = models.find(folder, None)
    model = checkpoint.load().to(device)
    wl.optimize(model, quantize=scheme)
    model(**checkpoint.inputs(9, 130, device))
    prompts = checkpoint.inputs(2, 20, device)["input_ids"]
    mask = (torch.arange(20) >= torch.tensor([[0], [5]])).long().to(device)
    for batch, tokens in (2, 3), (2, LONG_ANSWER + 1), (1, LONG_ANSWER + 1):
        lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        model.generate(prompts[:batch], attention_mask=mask[:batch], pad_token_id=0, **lengths)


@pytest.fixture
def cached(monkeypatch, tmp_path):
    """The kernels that the command puts in the cache, which are not compiled here."""
    kernels = set()
    monkeypatch.setattr(settings, "cache", tmp_path / "cache")
    monkeypatch.setattr(precompile, "fill_cache", lambda found, target: kernels.update(found) or len(found))
    return kernels


@pytest.fixture
def hostile_memory():
    """PyTorch then fills unwritten memory with NaN."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("name", "scheme"), CASES)
def test_it_finds_every_kernel_of_the_really_quantised_model(name, scheme, tmp_path, cached, monkeypatch, capsys):
    folder = save(name, tmp_path / "model").name
    with dry_run(H100, every_size=False) as needed, interpreted():
        serve(folder, scheme, "cpu")
    (tmp_path / "model/model.safetensors").unlink()
    monkeypatch.setattr("warploom.cli.model_kernels.base_class", lambda _: None)  # `serve` has no headless model
    monkeypatch.delattr(rowwise, "quantize_rows")  # on a large model, either would take its memory and many minutes
    monkeypatch.delattr(rowwise.Rowwise, "dequantize")
    assert main(["compile", folder, "--card", "h100-sxm", "--quantize", scheme.upper(), "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["quantize"], data["kernels"]) == (scheme, len(cached))
    assert len(needed) > 5 and sorted(kernel.name for kernel in needed - cached) == []


def test_a_model_whose_head_alone_can_be_quantised(tmp_path, cached, hostile_memory, monkeypatch, capsys):
    monkeypatch.setattr(settings, "disable", frozenset({"conv2d"}))  # which leaves the head's kernels
    transformers.ResNetConfig(**RESNET, architectures=["ResNetForImageClassification"]).save_pretrained(tmp_path)
    assert main(["compile", str(tmp_path), "--card", "h100-sxm", "--quantize", "w8a16"]) == 0
    assert f"in float16 with w8a16 needs {len(cached)} kernels" in capsys.readouterr().out
    with dry_run(H100, every_size=False) as needed:
        wl.linear(torch.zeros(5, 16).half(), wl.quantize(torch.ones(16, 16), "w8a16"), torch.zeros(16).half())
    assert needed and needed <= cached


def test_a_model_with_nothing_to_quantise_and_an_unknown_scheme_are_refused(tmp_path, cached, capsys):
    transformers.ResNetConfig(**RESNET).save_pretrained(tmp_path)
    assert main(["compile", str(tmp_path), "--quantize", "fp8"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "it has no linear layer" in line and not cached
    with pytest.raises(SystemExit):
        main(["compile", str(tmp_path), "--quantize", "int4"])
    assert re.findall(r"\w+", capsys.readouterr().err.rpartition("choose from")[2].split(")")[0]) == list(SCHEMES)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("name", "scheme"), CASES)
def test_on_a_gpu_the_quantised_model_then_misses_no_kernel(name, scheme, tmp_path):
    folder = save(name, tmp_path / "model").name

    def python(*words, **variables):
        variables = os.environ | {"WARPLOOM_CACHE": str(tmp_path / "cache")} | variables
        done = subprocess.run([sys.executable, *words], env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert python("-m", "warploom", "compile", folder, "--quantize", scheme, "--json")["compiled"]
    launches, compiles, fallbacks = python(__file__, folder, scheme, WARPLOOM_ON_MISS="raise")
    assert launches and (compiles, fallbacks) == (0, 0)


if __name__ == "__main__":  # the deployment, in a process that has loaded no kernel
    serve(*sys.argv[1:], "cuda")
    print([wl.stats().launches, wl.stats().compiles, wl.stats().fallbacks])
