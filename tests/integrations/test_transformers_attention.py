"""attn_implementation="warploom", against Transformers' eager attention."""

import copy
import os

import pytest
import torch
import transformers as hf
from model_zoo import LAYERS, VOCABULARY, assert_accurate, build, example
from transformers.masking_utils import create_causal_mask

import warploom as wl
import warploom.integrations.transformers
from warploom.compiler import masks

pytestmark = pytest.mark.filterwarnings("ignore::warploom.FallbackWarning")
LENGTH = 12
# Scores this large against the cap would show it if it were lost.
CHANGES = {"gemma2": dict(sliding_window=4, attn_logit_softcapping=2.0, query_pre_attn_scalar=8)}
CHANGES["gpt_oss"] = dict(experts_implementation="eager")
PADDINGS = {"none": None, "left": [[0] * 5 + [1] * 7, [1] * 12], "right": [[1] * 12, [1] * 3 + [0] * 9]}
HOLES = [[1, 1, 0, 0] + [1] * 8, [1] * 12]


def trio(name, device="cpu", **changes):
    """Ours, eager, and eager in fp32."""
    stock = build(name, device=device, attn_implementation="eager", **CHANGES.get(name, {}) | changes)
    ours = type(stock)._from_config(copy.deepcopy(stock.config), attn_implementation="warploom")
    ours.load_state_dict(stock.state_dict())
    return ours.eval().to(device, stock.dtype), stock, copy.deepcopy(stock).float()


def check(models, inputs, real=...):
    outputs = []
    for model, dtype in zip(models, (torch.bfloat16, torch.bfloat16, torch.float32), strict=True):
        cast = {key: item.to(dtype) for key, item in inputs.items() if getattr(item, "dtype", None) is torch.bfloat16}
        outputs.append(model(**inputs | cast)[0])
    assert outputs[0].isfinite().all()
    assert_accurate(*(output[real] for output in outputs))


def check_padded(models, name, rows, device):
    inputs = example(name, length=LENGTH, device=device)
    if rows is None:
        return check(models, inputs)
    mask = torch.tensor(rows, device=device)
    check(models, inputs | {"attention_mask": mask}, mask.bool())


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "gemma2", "gpt2", "gpt_oss", "bert", "vit"])
def test_models_match_stock(name, device, on_kernels):
    models = trio(name, device)
    for rows in [None] if name == "vit" else PADDINGS.values():
        check_padded(models, name, rows, device)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
def test_caches(name, cache, device, on_kernels):
    ours, *others = trio(name, device)
    prompt = example(name, length=LENGTH, device=device)["input_ids"]
    options = dict(max_new_tokens=4, do_sample=False, return_dict_in_generate=True, output_logits=True)
    for mask in torch.ones_like(prompt), torch.tensor(PADDINGS["left"], device=device):
        out = ours.generate(prompt, attention_mask=mask, cache_implementation=cache, disable_compile=True, **options)
        mask = torch.nn.functional.pad(mask, (0, 3), value=1)
        inputs = dict(attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), logits_to_keep=4)
        wanted = [model(out.sequences[:, :-1], **inputs).logits for model in others]
        assert_accurate(torch.stack(out.logits, 1).bfloat16(), *wanted)


def test_packed_sequences(device, on_kernels):
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 0, 1, 2, 3]], device=device)
    check(trio("llama", device), example("llama", 1, LENGTH, device=device) | {"position_ids": positions})


def test_cross_attention(device, on_kernels):
    models = trio("bert", device, is_decoder=True, add_cross_attention=True)
    memory = {"encoder_hidden_states": torch.randn(2, LENGTH, 128, device=device).bfloat16()}
    for mask in None, torch.tensor(PADDINGS["right"], device=device):
        check(models, example("bert", device=device) | memory | {"encoder_attention_mask": mask})


def additive(seen):
    return torch.zeros_like(seen, dtype=torch.bfloat16).masked_fill(~seen, torch.finfo(torch.bfloat16).min)


def test_a_callers_mask_of_ranges_and_a_later_edit_to_it(device, on_kernels):
    models, inputs = trio("llama", device), example("llama", length=LENGTH, device=device)
    band = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).tril(2).triu(-3)
    check(models, inputs | {"attention_mask": additive(band)})
    padding = torch.tensor(PADDINGS["right"], device=device)
    made = create_causal_mask(models[0].config, torch.empty(2, LENGTH, 0, device=device), padding, None)
    made.copy_(band)
    assert torch.equal(*(models[0](**inputs, attention_mask=mask).logits for mask in (made, additive(band))))


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "bert"])
def test_holes_fall_back(name, device, served):
    before = wl.stats().fallbacks
    check_padded(trio(name, device), name, HOLES, device)
    assert ["holes" in reason for reason in served] == [True] * LAYERS
    assert wl.stats().fallbacks - before == LAYERS * (device == "cuda")


@pytest.mark.parametrize("kind", ["bias", "heads"])
def test_a_callers_mask_that_is_no_range_falls_back(kind, served):
    seen = torch.ones(2, 2, LENGTH, LENGTH, dtype=torch.bool).tril()
    seen[:, 1].triu_(-2 if kind == "heads" else -LENGTH)
    mask = additive(seen) - (kind == "bias") * torch.rand(LENGTH, LENGTH).tril().bfloat16() * 4
    check(trio("llama"), example("llama", length=LENGTH) | {"attention_mask": mask})
    assert len(served) == LAYERS and all(served)


def test_position_bias_falls_back(device, served):
    check(
        trio("t5", device),
        example("t5", length=LENGTH, device=device)
        | {"attention_mask": torch.tensor(PADDINGS["right"], device=device)},
    )
    assert served and all("position bias" in reason for reason in served)


def test_output_attentions(served):
    inputs = example("mistral") | {"output_attentions": True}
    assert_accurate(*(model(**inputs).attentions for model in trio("mistral")))
    assert len(served) == LAYERS and all(served)


def test_training_has_dropout_and_true_gradients(served):
    models, inputs = trio("llama"), example("llama")
    with torch.enable_grad():
        with pytest.raises(RuntimeError, match="no gradient"):
            models[0](**inputs).logits.sum().backward()
        models[0].zero_grad()
        for model in models:
            model.train()(**inputs).logits.float().square().sum().backward()
    assert_accurate(*(model.model.layers[0].self_attn.q_proj.weight.grad for model in models))
    dropping = trio("llama", attention_dropout=0.5)[0].train()
    assert not torch.equal(dropping(**inputs).logits, dropping(**inputs).logits)
    assert "dropout" in served[-1]


def test_bad_input_is_refused():
    model, inputs = trio("llama")[0], example("llama")
    with pytest.raises(ValueError, match="does not know the option block_indices"):
        model(**inputs, block_indices=torch.zeros(1))
    with pytest.raises(TypeError, match="attention_mask must be a boolean or floating-point tensor"):
        model(**inputs, attention_mask=torch.ones(2, 1, 7, 7, dtype=torch.long))
    with pytest.raises(ValueError, match=r"attention_mask has shape \[2, 1, 7, 5\]"):
        model(**inputs, attention_mask=torch.ones(2, 1, 7, 5, dtype=torch.bool))


@pytest.mark.parametrize("rows", [None, PADDINGS["left"]])
def test_a_model_that_adds_the_mask_itself_is_unchanged(rows):
    config = hf.BloomConfig(vocab_size=VOCABULARY, hidden_size=64, n_layer=1, n_head=2)
    stock = hf.BloomModel(config).eval()
    ours = hf.BloomModel._from_config(copy.deepcopy(config), attn_implementation="warploom").eval()
    ours.load_state_dict(stock.state_dict())
    inputs = example("llama", length=LENGTH) | {"attention_mask": rows and torch.tensor(rows)}
    assert torch.equal(ours(**inputs)[0], stock(**inputs)[0])


def test_one_compiled_graph_serves_padding_and_holes(graphs, served):
    ours, *others = trio("mistral")
    models = torch.compile(ours, backend="warploom", fullgraph=True), *others
    for rows in PADDINGS["left"], HOLES, PADDINGS["right"]:
        check_padded(models, "mistral", rows, "cpu")
    assert [bool(reason) for reason in served] == [False, False, True, True, False, False]
    assert [str(graph).count("warploom.key_ranges") for graph in graphs] == [1]


def test_a_compiled_fallback_is_counted_on_every_call(graphs, served):
    ours, *others = trio("t5", num_layers=1)
    for _ in range(2):
        check((torch.compile(ours, backend="warploom", fullgraph=True), *others), example("t5"))
    assert len(served) == 6 and all(served)


def test_a_compiled_static_step_never_asks_the_host(graphs, served):
    model = trio("llama", num_hidden_layers=1)[0]
    config = hf.CompileConfig(backend="warploom", fullgraph=True)
    config._compile_all_devices = True
    inputs = {
        "input_ids": example("llama", length=LENGTH)["input_ids"],
        "attention_mask": torch.tensor(PADDINGS["left"]),
    }
    options = dict(max_new_tokens=4, do_sample=False, cache_implementation="static")
    model.generate(**inputs, **options, compile_config=config)
    model.generate(inputs["input_ids"], **options, compile_config=config)
    assert graphs and all("warploom.attention" in text and "key_ranges" not in text for text in map(str, graphs))
    assert served == [None] * 8


def test_under_capture_only_a_mask_without_padding_is_trusted(monkeypatch, served):
    monkeypatch.setattr(masks, "capturing", lambda tensor: True)
    models = trio("mistral")
    check_padded(models, "mistral", None, "cpu")
    check_padded(models, "mistral", HOLES, "cpu")
    assert ["captured" in str(reason) for reason in served] == [False] * LAYERS + [True] * LAYERS


@pytest.mark.gpu
def test_a_captured_model_follows_its_mask():
    ours, *others = trio("bert", "cuda")
    inputs = example("bert", length=LENGTH, device="cuda")
    inputs["attention_mask"] = torch.tensor(HOLES, device="cuda")
    ours(**inputs)
    inputs["attention_mask"].fill_(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ours(**inputs)[0]
    inputs["attention_mask"].copy_(torch.tensor(HOLES))
    graph.replay()
    assert_accurate(out, *(model(**inputs)[0] for model in others))


def test_minilm(device, on_kernels):
    source = os.environ.get("WARPLOOM_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
    ours, stock = (
        hf.AutoModel.from_pretrained(source, dtype=torch.float16, attn_implementation=name).to(device)
        for name in ("warploom", "sdpa")
    )
    texts = ["The loom is warped first.", "Then the weft goes over and under, row after row, until the cloth is done."]
    inputs = hf.AutoTokenizer.from_pretrained(source)(texts, padding=True, return_tensors="pt").to(device)
    real = inputs["attention_mask"].bool()
    assert not real.all()
    assert_accurate(*(model(**inputs)[0][real] for model in (ours, stock, copy.deepcopy(stock).float())))
