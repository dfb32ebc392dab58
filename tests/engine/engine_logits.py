"""Models of every kind, and the engine's logits for them against Transformers'."""

import copy

import torch
from engine_helpers import CONTEXT, LLAMA3, engine_for, ids, prompts_of, tiny, watch_requests

import warploom as wl
from warploom.engine import runner
from warploom.ops.sample.choice import unpack

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"rope_parameters": YARN}),
}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "odd sizes": ("mistral", {"sliding_window": None, "num_key_value_heads": 1, "head_dim": 10, "hidden_act": "relu"}),
}
PROMPTS, NEW = prompts_of(90, 1, 17, 32, 47), 20
SEEDS = range(1, len(PROMPTS) + 1)


def model_of(name):
    kind, options = (MODELS | VARIANTS)[name]
    return tiny(kind, **options)


def generate(model, graphed=True, **options):
    with engine_for(model, **options) as engine:
        assert bool(engine._client.core.runner.graphs) == (graphed and model.device.type == "cuda")
        with torch.inference_mode():
            for keys, values in engine._client.core.runner.arena.layers:
                keys.fill_(torch.nan), values.fill_(torch.nan)
        states = watch_requests(engine)
        return ids(engine.generate(PROMPTS, NEW, seed=SEEDS)), states


def generate_with_logits(model, monkeypatch, run=generate, **options):
    """The tokens, and the logits that each came from. They are filed by seed and position, inside any graph."""
    seen = torch.zeros(len(PROMPTS) + 1, CONTEXT, model.config.vocab_size, dtype=model.dtype, device=model.device)
    sample = runner.sample

    def spy(logits, choices, *others):
        if not logits.is_meta:
            rows = unpack(choices)
            seen[rows.seed[:, 0], rows.position[:, 0]] = logits
        sample(logits, choices, *others)

    monkeypatch.setattr(runner, "sample", spy)
    tokens, states = run(model, **options)
    logits = torch.cat([seen[n + 1, len(prompt) : len(prompt) + NEW] for n, prompt in enumerate(PROMPTS)])
    assert logits.argmax(-1).view(-1, NEW).tolist() == tokens
    return tokens, logits.float(), states


@torch.no_grad()
def stock_logits(model, tokens):
    whole = [
        torch.tensor([prompt + new[:-1]], device=model.device) for prompt, new in zip(PROMPTS, tokens, strict=True)
    ]
    return torch.cat([model(each).logits[0, -NEW:].float() for each in whole])


def assert_within_contract(model, device, dtype, monkeypatch, **options):
    """`model` is fp32. Its frequencies stay so in the narrow copy, as they do in a loaded model."""
    narrow, fallbacks = copy.deepcopy(model), wl.stats().fallbacks
    for weight, rounded in zip(model.parameters(), narrow.parameters(), strict=True):
        rounded.data = rounded.data.to(dtype)
        weight.data = rounded.data.float()
    tokens, logits, states = generate_with_logits(narrow.to(device), monkeypatch, **options)
    exact = stock_logits(model, tokens).to(device)
    allowed = 2 * (stock_logits(narrow, tokens) - exact).abs().max() + exact.abs().max() * torch.finfo(dtype).eps / 2
    assert (logits - exact).abs().max() <= allowed < exact.std()
    assert wl.stats().fallbacks == fallbacks
    return tokens, logits, allowed, states
