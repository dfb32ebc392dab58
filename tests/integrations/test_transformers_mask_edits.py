"""A mask that Transformers built may be written to in any way, at any time. One that is not costs no further check."""

import pytest
import torch
import transformers as hf
from model_zoo import build, example, work
from transformers.masking_utils import create_causal_mask

import warploom.integrations.transformers  # noqa: F401
from warploom.compiler import masks

pytestmark = [
    pytest.mark.usefixtures("graphs", "lenient"),
    pytest.mark.filterwarnings("ignore::warploom.FallbackWarning"),
]
HOLE = slice(None), slice(None), slice(4, None), slice(1, 3)


def in_place(mask):
    mask[HOLE] = False


def through_data(mask):
    mask.data[HOLE] = False


def narrow_through_data(mask):
    mask.data[:, :, 4:, :3] = False


def through_dlpack(mask):
    torch.from_dlpack(mask)[HOLE] = False


def replace_data(mask):
    mask.data = mask.triu(-2)


def transpose(mask):
    mask.transpose_(2, 3)


def llama(device="cpu", name="llama", **changes):
    return build(name, device=device, attn_implementation="warploom", **changes), example(name, device=device)


def new_mask(model):
    padding = torch.tensor([[1] * 7, [1] * 6 + [0]], device=model.device)
    return create_causal_mask(model.config, torch.empty(2, 7, 0, device=model.device), padding, None)


@pytest.fixture
def checks(monkeypatch):
    """One entry for each time that the host looks for holes, which synchronises."""
    seen, agrees = [], masks._agrees
    monkeypatch.setattr(masks, "_agrees", lambda *args: seen.append(1) or agrees(*args))
    return seen


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("backend", [None, "warploom", "eager"])
def test_an_edit_before_the_call(backend, mode, device):
    model, inputs = llama(device, num_hidden_layers=1)
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    for edit in in_place, through_data, narrow_through_data, through_dlpack, replace_data, transpose:
        with mode():
            given = {"attention_mask": new_mask(model), **inputs}
            before = run(**given).logits
            edit(given["attention_mask"])
            after = run(**given).logits
            assert torch.equal(after, run(**inputs, attention_mask=given["attention_mask"].clone()).logits), edit
        assert not torch.equal(after, before), edit


@pytest.mark.parametrize("made", ["outside", "inside"])
@pytest.mark.parametrize("how", ["eager", "compiled", "graph break"])
@pytest.mark.parametrize("edit", [in_place, narrow_through_data, "earlier view"])
def test_an_edit_between_layers(edit, how, made):
    model, _ = llama(num_hidden_layers=1)
    q, k, v = torch.randn(3, 2, 2, 7, 64).bfloat16()

    def attend(mask):
        return masks.attend_masked(q, k, v, mask, None, None, None, False)

    def two_layers(mask):
        if mask is None:
            mask = torch.ones(2, 1, 7, 7, dtype=torch.bool).tril()
            masks.annotate(mask, whole=True)
        view = mask.data if edit == "earlier view" else None
        first = attend(mask)
        change = (lambda _: in_place(view)) if edit == "earlier view" else edit
        (torch.compiler.disable(change) if how == "graph break" else change)(mask)
        return first, attend(mask), mask

    run = two_layers if how == "eager" else torch.compile(two_layers, backend="warploom", fullgraph=how == "compiled")
    first, second, mask = run(new_mask(model) if made == "outside" else None)
    assert torch.equal(second, attend(mask.clone())) and not torch.equal(second, first)


@pytest.mark.parametrize("compiled", ["nothing", "model", "layers"])
def test_an_unedited_mask_is_checked_once(compiled, device, checks, on_kernels):
    model, inputs = llama(device)
    for part in {"nothing": [], "model": [model], "layers": model.model.layers}[compiled]:
        part.compile(backend="warploom", fullgraph=True)
    for calls in 1, 2:
        model(**inputs, attention_mask=torch.ones(2, 7, device=device).tril(4))
        assert len(checks) == calls


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_window_is_never_checked(dynamic, graphs, checks):
    model, inputs = llama(name="mistral")
    torch.compile(model, backend="warploom", fullgraph=True, dynamic=dynamic)(**inputs | {"use_cache": True})
    assert not checks and [work(graphs[0]).count(name) for name in ("attention", "amin")] == [2, 1]


def test_a_static_caches_steps_share_one_graph_and_one_check_each(device, graphs, checks, on_kernels):
    model, inputs = llama(device)
    config = hf.CompileConfig(backend="warploom", fullgraph=True, mode="default")
    config._compile_all_devices = True
    options = dict(max_new_tokens=5, do_sample=False, cache_implementation="static", compile_config=config)
    model.generate(inputs["input_ids"], attention_mask=torch.ones(2, 7, device=device).triu().long(), **options)
    assert len(checks) == 5 and len(graphs) == 1 and "key_ranges" not in work(graphs[0])
