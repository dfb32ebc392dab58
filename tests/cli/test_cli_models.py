"""`warploom try` and `warploom compile`, on tiny random models."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import warploom as wl
from warploom.bench import models, quantized, trial
from warploom.cli import main, model_kernels, try_model
from warploom.runtime.cache import read_entry
from warploom.runtime.plan import dry_run
from warploom.runtime.settings import settings
from warploom.runtime.target import H100
from warploom.torch_private.inductor import interpreted

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY = {
    "bert": (transformers.BertModel, {**SIZES, "vocab_size": 96, "max_position_embeddings": 48}),
    "llama": (transformers.LlamaForCausalLM, {**SIZES, "vocab_size": 96}),
    "vit": (transformers.ViTModel, {**SIZES, "image_size": 16, "patch_size": 8}),
    "resnet": (
        transformers.ResNetModel,
        {"embedding_size": 16, "hidden_sizes": [32], "depths": [1], "layer_type": "basic", "image_size": 40},
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}
    for name, (model_class, sizes) in TINY.items():
        torch.manual_seed(0)
        folders[name] = str(tmp_path_factory.mktemp("models") / f"[bold]{name}")
        model_class(model_class.config_class(**sizes)).save_pretrained(folders[name])
    return folders


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(trial, "why_no_kernels", lambda: "none in this test")
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        yield


@pytest.mark.parametrize(("name", "kind"), [("bert", models.ENCODER), ("llama", models.CAUSAL), ("vit", models.IMAGE)])
def test_without_a_gpu_try_runs_the_reference_and_times_nothing(name, kind, saved, no_gpu, capsys):
    assert main(["try", saved[name], "--json", "--batch", "2", "--dtype", "bf16"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["kind"], data["batch"], data["dtype"]) == (kind, 2, "bfloat16")
    assert (data["path"], data["microseconds"], data["launches"]) == ("reference", {}, 0)
    assert 0 < data["errors"]["warploom"] < 3 * data["errors"]["eager"] < 0.5
    assert data["report"]["graphs"] and sum(row["operator"] == "linear" for row in data["report"]["replaced"]) >= 6
    assert data["report"]["attention"] == [{"calls": 1, "reason": None}]


def test_try_shows_a_resnets_convolutions(saved, no_gpu, capsys):
    assert main(["try", saved["resnet"], "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["kind"], data["length"], data["report"]["left"]) == (models.IMAGE, 40, [])
    assert 0 < data["errors"]["warploom"] < 3 * data["errors"]["eager"]
    assert sum("batch norm" in row["fusions"] for row in data["report"]["replaced"]) == 4
    assert "channels-last" in data["notes"][0] and "attn_implementation" not in str(data["report"]["notes"])


def test_a_model_that_views_its_images_is_tried_contiguous():
    model, inputs = torch.nn.Conv2d(3, 8, 3), {"input": torch.randn(2, 3, 5, 5)}
    model.register_forward_hook(lambda _, __, result: result.view(2, -1))
    assert not trial._try_channels_last(model, inputs)
    assert model(**inputs).shape == (2, 72)


def test_try_shows_what_a_scheme_costs(saved, no_gpu, capsys):
    assert main(["try", saved["llama"], "--json", "--quantize", "FP8"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert data["quantize"] == data["report"]["quantize"] == "fp8" and len(data["report"]["quantized"]) == 8
    assert 10 * data["errors"]["eager"] < data["errors"]["warploom"] < 0.1
    assert any("With fp8, warploom's error is" in str(part) for part in try_model._figures(data))


def test_try_runs_a_quantised_checkpoint_without_its_tool(no_gpu, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    folder = str(CHECKPOINTS / "ct-act-order")
    assert main(["try", folder, "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert data["report"]["quantize"] == "w4a16" and "model.layers.0.mlp.experts" in data["report"]["quantized"]
    assert 0 < data["errors"]["warploom"] < 3 * data["errors"]["eager"]
    for command in "try", "compile":
        assert main([command, folder, "--quantize", "fp8"]) == 2
        assert "already quantised, and runs as it is" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gptq-act-order", "gptq-dynamic", "awq", "ct-mxfp4", "ct-mixed", "modelopt"])
def test_a_checkpoint_gives_its_tools_logits_and_its_headers_give_its_layouts(name):
    checkpoint = models.find(str(CHECKPOINTS / name), "bfloat16", quantized=True)
    (model, packed), (_, blank) = (quantized.load(checkpoint, device) for device in ("cpu", "meta"))
    found, wanted = (
        [(w.format, [(p.shape, p.stride(), p.dtype) for p in w.parts]) for each in layers for w in each.values()]
        for layers in (blank.values(), packed.values())
    )
    expected = torch.load(CHECKPOINTS / name / "expected.pt")
    error = model(expected["tokens"][None]).logits[0] - expected["logits"]
    assert found == wanted != [] and error.norm() < 0.03 * expected["logits"].norm()  # of bf16's rounding


def test_the_text_report_names_the_model_and_claims_nothing(saved, no_gpu, capsys):
    assert main(["try", saved["bert"]]) == 0
    out = capsys.readouterr().out
    assert saved["bert"] in out and "length 48" in out and "7 of 7 linear layers" in out
    assert "no speed-up is claimed" in out and "Inductor's speed" not in out


@pytest.mark.parametrize("window", [4, None])
def test_only_a_mask_that_hides_nothing_is_left_out(window):
    config = transformers.MistralConfig(**SIZES, num_key_value_heads=2, vocab_size=96, sliding_window=window)
    model, tokens, masks = transformers.MistralModel(config).eval(), torch.arange(12)[None], []
    expected = model(tokens).last_hidden_state
    model.layers[0].register_forward_pre_hook(
        lambda _, __, named: masks.append(named["attention_mask"]), with_kwargs=True
    )
    with trial._no_idle_masks(), torch.no_grad():
        found = torch.compile(model, backend="eager")(tokens).last_hidden_state
    torch.testing.assert_close(found, expected)
    assert (masks[0] is None) == (window is None)


@pytest.mark.parametrize("command", ["try", "compile"])
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "not a folder with a config.json"),
        ("{", "not a valid JSON"),
        ('{"model_type": "nothing-known"}', "nothing-known"),
        ('{"model_type": "t5"}', "encoder-decoder"),
        ('{"model_type": "wav2vec2"}', "neither text nor images"),
        ('{"model_type": "bert", "quantization_config": {"bits": 4}}', "quant_method is None"),
        ('{"model_type": "bert", "quantization_config": {"quant_method": "fp8"}}', "'bert'"),
        ('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}', "code of its own"),
    ],
)
def test_a_missing_or_unsupported_model_gets_one_line(command, config, cause, tmp_path, capsys):
    if config:
        (tmp_path / "config.json").write_text(config)
    assert main([command, str(tmp_path), "--json"]) == 2
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert not out and cause in line


def test_try_refuses_missing_weights_and_too_many_tokens(saved, tmp_path, capsys):
    transformers.BertConfig().save_pretrained(tmp_path)
    assert main(["try", str(tmp_path)]) == main(["try", saved["bert"], "--length", "49"]) == 2
    weights, length = capsys.readouterr().err.splitlines()
    assert "cannot load the weights" in weights and "only 48 positions" in length


def test_compile_refuses_an_unknown_card_and_an_unwritable_cache(saved, monkeypatch, capsys):
    monkeypatch.setattr(settings, "cache", settings.cache)  # so that it is put back
    assert main(["compile", saved["bert"], "--card", "a100"]) == 2
    assert main(["compile", saved["bert"], "--cache", f"{saved['bert']}/config.json/cache"]) == 2
    card, cache = capsys.readouterr().err.splitlines()
    assert "h100-sxm" in card and "cannot write the cache" in cache


def test_a_dry_run_covers_other_batches_lengths_padding_and_generate(saved):
    checkpoint = models.find(saved["llama"], None)
    model = checkpoint.load()
    wl.optimize(model)
    with dry_run(H100, every_size=False) as needed, interpreted(), torch.no_grad():
        model(**checkpoint.inputs(9, 130, "cpu"))
        prompts, mask = torch.randint(3, 96, (2, 20)), torch.arange(20) >= torch.tensor([[0], [5]])
        model.generate(prompts, attention_mask=mask.long(), max_new_tokens=3, min_new_tokens=3, pad_token_id=0)
        with torch.compiler.set_stance("force_eager"):  # attention alone
            model(**checkpoint.inputs(1, 600, "cpu"))
            model.generate(prompts[:1, :5], num_beams=2, max_new_tokens=3, min_new_tokens=3, pad_token_id=0)
    assert len([kernel for kernel in needed if kernel.name.startswith("flash_attention")]) > 2
    assert needed <= model_kernels.kernels_for(checkpoint, H100)


def test_a_dry_run_covers_other_batches_and_either_layout_of_weights_and_images(saved):
    checkpoint = models.find(saved["resnet"], None)
    layouts = torch.contiguous_format, torch.channels_last
    with dry_run(H100, every_size=False) as needed, interpreted(), torch.no_grad():
        for weights in layouts:
            model = checkpoint.load().to(memory_format=weights)
            wl.optimize(model)
            for batch, images in zip((70, 5), layouts, strict=True):
                model(checkpoint.inputs(batch, 40, "cpu")["pixel_values"].contiguous(memory_format=images))
    assert len(needed) > 3 and needed <= model_kernels.kernels_for(checkpoint, H100)


def test_compile_fills_a_cache_from_a_configuration_alone_and_mends_it(tmp_path, monkeypatch, capsys):
    sizes = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "num_labels": 16, "image_size": 16}
    transformers.ResNetConfig(**sizes, architectures=["ResNetForImageClassification"]).save_pretrained(tmp_path)
    monkeypatch.setattr(settings, "cache", settings.cache)
    monkeypatch.setattr(settings, "on_miss", "raise")
    monkeypatch.setattr(settings, "disable", frozenset({"conv2d"}))  # which leaves the few kernels of one layer
    words = ["compile", str(tmp_path), "--cache", str(tmp_path / "cache"), "--card", "h200", "--json"]
    assert main(words) == 0
    first, entries = json.loads(capsys.readouterr().out), list((tmp_path / "cache").iterdir())
    assert first["kernels"] == first["compiled"] == len(entries) > 0
    entries[0].write_bytes(b"")
    assert main(words) == 0
    assert json.loads(capsys.readouterr().out)["compiled"] == 1 and all(map(read_entry, entries))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_on_a_gpu_try_times_all_three_and_compiles_nothing_after_compile(name, saved, tmp_path):
    def command(*words, **variables):
        variables = os.environ | {"WARPLOOM_CACHE": str(tmp_path)} | variables
        done = subprocess.run([sys.executable, "-m", "warploom", *words, "--json"], env=variables, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    assert command("compile", saved[name], CUDA_VISIBLE_DEVICES="")["compiled"]
    data = command("try", saved[name], "--batch", "5", "--length", "40")
    assert (data["path"], data["compiles"], data["fallbacks"]) == ("kernels", 0, 0)
    assert data["errors"]["warploom"] < 3 * data["errors"]["eager"]
    assert all(set(data["microseconds"][method]) == {"eager", "inductor", "warploom"} for method in ("graph", "wall"))
