"""What wl.optimize does to a Transformers model's attention and `generate`. On a CPU, a replay is another call."""

import copy
import inspect
import pickle
import threading

import pytest
import torch
import transformers as hf
from model_zoo import assert_accurate, build, check_model, example
from transformers.masking_utils import create_causal_mask

import warploom as wl
from warploom.patching import generation, replay

pytestmark = pytest.mark.usefixtures("graphs")
LEFT = [[0, 0, 0, 1, 1, 1, 1], [1] * 7]


@pytest.fixture(autouse=True)
def uncompiled_prompts(monkeypatch):
    monkeypatch.setattr(generation, "LONG_ANSWER", 2)


@pytest.fixture
def captures(monkeypatch):
    """How often each captured graph has been replayed."""
    counts, capture = [], replay.capture

    def counted(call, device):
        index, run = len(counts), capture(call, device)
        counts.append(0)

        def again():
            counts[index] += 1
            return run()

        return again

    monkeypatch.setattr(replay, "capture", counted)
    return counts


def pair(name="llama", device="cpu", **changes):
    model = build(name, device=device, **{"num_hidden_layers": 1} | changes)
    stock = copy.deepcopy(model)
    stock.set_attn_implementation("eager")
    wl.optimize(model)
    return model, stock


def check_generate(model, stock, new=5, mask=None, length=7, **options):
    """Every step's logits, against one pass of the stock model over the same tokens."""
    prompt = example("llama", length=length, device=model.device)["input_ids"]
    mask = torch.ones_like(prompt) if mask is None else torch.tensor(mask, device=model.device)
    options = dict(do_sample=False, return_dict_in_generate=True, output_logits=True) | options
    out = model.generate(prompt, attention_mask=mask, max_new_tokens=new, **options)
    mask = torch.nn.functional.pad(mask, (0, new - 1), value=1)
    inputs = dict(attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), logits_to_keep=new)
    wanted = [net(out.sequences[:, :-1], **inputs).logits for net in (stock, copy.deepcopy(stock).float())]
    assert_accurate(torch.stack(out.logits, 1).bfloat16(), *wanted)
    return out


def cache_of(out):
    return next(item for item in out.values() if isinstance(item, hf.Cache))


@pytest.mark.parametrize("name", ["gemma2", "gpt2"])
def test_steps_are_replayed_from_one_graph(name, device, captures, on_kernels):
    changes = dict(num_hidden_layers=2, sliding_window=4) if name == "gemma2" else {}
    model, stock = pair(name, device, **changes)
    check_generate(model, stock, 6, LEFT)
    check_generate(model, stock, 4, LEFT[::-1], do_sample=True)
    assert captures == [4 + 2]
    assert wl.optimize(model).as_dict()["graphs"] == 1


def test_the_static_cache_grows_and_hands_its_tokens_back(monkeypatch, device, captures, graphs):
    monkeypatch.setattr(generation, "BUCKET", 8)
    model, stock = pair("mistral", device)
    out = check_generate(model, stock, 20)
    assert len(captures) == 3 and len(graphs) == 1
    cache, tokens = cache_of(out), out.sequences
    assert type(cache) is hf.DynamicCache and cache.get_seq_length() == 26
    wanted = [net(tokens).logits[:, -1:] for net in (stock, copy.deepcopy(stock).float())]
    assert_accurate(stock(tokens[:, -1:], None, None, cache).logits, *wanted)


def test_a_mask_with_holes_is_no_fallback_after_optimize(device, served, monkeypatch):
    monkeypatch.setenv("WARPLOOM_STRICT", "1")
    model, stock = pair("llama", device)
    mask = torch.tensor([[1, 0, 1, 1, 0, 1, 1], [1] * 7], device=device)
    inputs = example("llama", length=7, device=device) | {"attention_mask": mask}
    with torch.no_grad():
        assert_accurate(*(net(**inputs).logits for net in (model, stock, copy.deepcopy(stock).float())))
    assert not any(served)


def test_a_huge_limit_reserves_no_more_than_is_used():
    model, _ = pair()
    stop = hf.StoppingCriteriaList([lambda ids, scores: torch.full((2,), ids.shape[1] == 10)])
    with torch.compiler.set_stance("force_eager"):
        tokens = model.generate(example("llama")["input_ids"], max_new_tokens=10**9, stopping_criteria=stop)
    assert tokens.shape[1] == 10 and model.generate.decoder.capacity == 2 * generation.BUCKET


def test_changed_weights_and_late_hooks_take_effect(device, captures):
    model, stock = pair(device=device)
    check_generate(model, stock)
    for assign in False, True:
        new = build("llama", device=device, num_hidden_layers=1).state_dict()
        for net in model, stock:
            net.load_state_dict(copy.deepcopy(new), assign=assign)
        check_generate(model, stock)
    assert captures == [6, 3]
    calls = []
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    with torch.compiler.set_stance("force_eager"):
        check_generate(model, stock, 3)
    assert len(calls) == 3 and captures == [6, 3]


def replace_weight(model):
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)


def move_weight(model):
    model.model.norm.weight.data = -model.model.norm.weight


def add_hook(model):
    model.model.norm.register_forward_hook(lambda module, inputs, output: -output)


def set_attribute(model):
    model.model.norm.variance_epsilon = 100.0


@pytest.mark.parametrize("change", [replace_weight, move_weight, add_hook, set_attribute])
def test_a_change_between_steps_takes_effect_at_once(change, device, captures):
    model, stock = pair(device=device)
    prompt, logits = example("llama", device=device)["input_ids"], []
    for net in model, stock, copy.deepcopy(stock).float():

        def meddle(ids, scores, net=net):
            if ids.shape[1] == 9:
                change(net)
            return torch.arange(scores.shape[1], device=device).eq(ids.shape[1]).expand_as(scores).float()

        options = dict(do_sample=False, return_dict_in_generate=True, output_logits=True, logits_processor=[meddle])
        logits.append(torch.stack(net.generate(prompt, max_new_tokens=4, **options).logits))
    assert_accurate(logits[0].bfloat16(), logits[1].bfloat16(), logits[2])
    assert captures[0] >= 2


def test_other_ways_to_generate_keep_their_cache(monkeypatch, captures):
    model, stock = pair()
    prompt = example("llama", batch=1)["input_ids"]
    with torch.compiler.set_stance("force_eager"):
        monkeypatch.setattr(generation, "StaticDecoder", None)
        check_generate(model, stock, mask=[[1, 0, 1, 1, 1, 1, 1], [1] * 7])
        check_generate(model, stock, cache_implementation="dynamic")
        check_generate(model, stock, disable_compile=True)
        check_generate(model, stock, use_cache=False)
        assert len(check_generate(model, stock, output_hidden_states=True).hidden_states) == 5
        own = hf.DynamicCache()
        check_generate(model, stock, past_key_values=own)
        assert own.get_seq_length() == 11
        for options in {"num_beams": 2}, {"assistant_model": stock}, {"prompt_lookup_num_tokens": 2}:
            assert model.generate(prompt, max_new_tokens=4, **options).shape == (1, 11)
        monkeypatch.setattr(generation, "free_bytes", lambda device: 0)
        check_generate(model, stock)


def test_a_step_that_is_not_one_graph_runs_as_usual(monkeypatch, captures):
    model, stock = pair()
    monkeypatch.setattr(replay, "step", lambda *_: torch._dynamo.graph_break())
    check_generate(model, stock, 2)
    assert not captures and "no CUDA graph" in str(wl.optimize(model))


def test_a_step_that_reads_a_value_on_the_host_is_not_captured(monkeypatch, captures):
    (model, stock), step = pair(), replay.step

    def reading(model, forward, decoder, *others):
        return step(model, forward, decoder, *others) + decoder.length[None].nonzero().sum()

    monkeypatch.setattr(replay, "step", reading)
    check_generate(model, stock, 3)
    assert not captures and "no CUDA graph" not in str(wl.optimize(model))


def test_a_second_thread_leaves_the_static_cache_alone(captures):
    model, stock = pair()
    done = []

    def interrupt(ids, scores):
        if ids.shape[1] == 10:
            thread = threading.Thread(target=torch.no_grad()(lambda: done.append(check_generate(model, stock, 2))))
            with torch.compiler.set_stance("force_eager"):
                thread.start()
                thread.join()
        return scores

    check_generate(model, stock, 6, logits_processor=[interrupt])
    assert done and captures == [4]


def test_another_threads_compile_does_not_disturb_the_steps(captures):
    (model, stock), compiling, finish = pair(), threading.Event(), threading.Event()

    def slow_backend(graph, inputs):
        compiling.set()
        assert finish.wait(60)
        return graph

    thread = threading.Thread(target=torch.compile(lambda x: x + 1, backend=slow_backend), args=(torch.ones(1),))

    def interrupt(ids, scores):
        if ids.shape[1] == 9:
            thread.start()
            assert compiling.wait(60)
        elif ids.shape[1] == 11:
            finish.set()
            thread.join()
        return scores

    check_generate(model, stock, 6, logits_processor=[interrupt])
    assert captures == [4]


def test_the_choice_is_for_one_model_and_is_undone(served):
    model = build("llama", num_hidden_layers=1)
    config, other, inputs = model.config, type(model)(model.config).bfloat16().eval(), example("llama")
    before = set(vars(model))
    report = wl.optimize(model)
    other(**inputs)
    assert not served and config._attn_implementation == "sdpa"
    wl.compare(model, **inputs)
    assert served == [None] and report.as_dict()["attention"] == [{"calls": 1, "reason": None}]
    model.config.use_cache = False
    wl.restore(model)
    model(**inputs)
    assert served == [None] and set(vars(model)) == before
    assert model.config is model.model.layers[0].self_attn.config is config
    assert (config._attn_implementation, config.use_cache) == ("sdpa", False)


def test_a_copy_generates_by_itself(captures):
    model, stock = pair()
    model.generate.decoder = threading.Lock()  # like a CUDA graph, it cannot be copied
    twin = copy.deepcopy(model)
    twin.generate.decoder = threading.Lock()
    twin = pickle.loads(pickle.dumps(twin))
    model.lm_head.weight.zero_()
    wl.restore(model)
    check_generate(twin, stock)
    assert captures == [3] and twin.generate.__self__ is twin
    wl.restore(twin)
    assert twin.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"dtype": torch.float32}, "float32"),
        ("llama", {"head_dim": 16}, "16"),
        ("t5", {}, "exchanged"),
        ("gpt2", {"attn_implementation": "eager"}, "attention weights"),
    ],
)
def test_a_model_that_the_kernel_cannot_serve_is_left_alone(name, changes, cause):
    model = build(name, **changes)
    config, notes = model.config, wl.optimize(model).as_dict()["notes"]
    assert model.config is config and any("attn_implementation" in note and cause in note for note in notes)


@pytest.mark.parametrize(("name", "stock_attention"), [("llama", "sdpa"), ("gemma2", "eager")])
def test_gradients_take_the_models_own_attention(name, stock_attention, served):
    model, stock = pair(name, attn_implementation=stock_attention)
    assert model.config._attn_implementation == f"warploom+{stock_attention}"
    models, inputs = (model, stock, copy.deepcopy(stock).float()), example("llama")
    with torch.enable_grad(), torch.compiler.set_stance("force_eager" if name == "gemma2" else "default"):
        for net in models:
            net(**inputs).logits.float().square().sum().backward()
    assert_accurate(*(net.model.layers[0].self_attn.q_proj.weight.grad for net in models))
    assert not served


def test_a_padded_encoder(device, on_kernels):
    model, stock = pair("bert", device)
    check_model(model, stock, example("bert", device=device) | {"attention_mask": torch.tensor(LEFT, device=device)})


def test_generate_still_looks_like_a_method():
    model, stock = pair()
    for name in "__name__", "__doc__", "__func__":
        assert getattr(model.generate, name) == getattr(stock.generate, name)
    assert inspect.signature(model.generate) == inspect.signature(stock.generate)


def test_changes_to_the_original_config_take_effect():
    model = build("llama", num_hidden_layers=1)
    config, prompt = model.config, example("llama")["input_ids"]
    wl.optimize(model)
    model.config.own, config.output_hidden_states = 1, True
    with torch.compiler.set_stance("force_eager"):
        assert model(prompt).hidden_states
        config.output_hidden_states = False
        model.generate(prompt, max_new_tokens=2)
    assert not model.config.output_hidden_states and model.config.own == 1
    config.output_hidden_states = True
    wl.restore(model)
    assert config.output_hidden_states and config.own == 1


def test_a_model_built_from_an_optimised_ones_config_is_optimised_in_full():
    model, _ = pair()
    other = type(model)(model.config).bfloat16()
    assert "keeps" not in str(wl.optimize(other)) and isinstance(other.generate, generation.Generate)


def test_a_mask_that_is_edited_before_a_compiled_call():
    model, stock = pair()
    padding, inputs = torch.tensor([[1] * 7, [1] * 6 + [0]]), example("llama")
    masks = [create_causal_mask(net.config, torch.empty(2, 7, 0).bfloat16(), padding, None) for net in (model, stock)]
    masks[0][:, :, 3:, 1:3], masks[1][:, :, 3:, 1:3] = False, -torch.inf
    wanted = [net(**inputs, attention_mask=masks[1]).logits for net in (stock, copy.deepcopy(stock).float())]
    assert_accurate(model(**inputs, attention_mask=masks[0]).logits, *wanted)


@pytest.mark.parametrize("stance", ["default", "force_eager"])
def test_a_mask_that_a_hook_edits_in_inference_mode(stance):
    def knock_out(module, args, kwargs):
        kwargs["attention_mask"][:, :, 3:, 1:3] = -torch.inf

    model, stock = pair("gemma2", attn_implementation="eager")
    models, inputs = (model, stock, copy.deepcopy(stock).float()), example("llama")
    for net in models:
        net.model.layers[0].register_forward_pre_hook(knock_out, with_kwargs=True)
    with torch.inference_mode(), torch.compiler.set_stance(stance):
        assert_accurate(*(net(**inputs).logits for net in models))
