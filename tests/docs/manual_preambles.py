"""The values that the examples of each page take for granted, and stand-ins for the models that they name."""

import os

import torch
import torch.distributed as dist
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn

import warploom as wl

DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
MIXTURE = "mixtral"
WIDTH = 256


def save_models(folder):
    """Tiny ones, in folders with the real ones' names, which Transformers prefers to the hub. So none is downloaded."""
    letters = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    shape = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 512}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 4}
    heads = {"num_key_value_heads": 2, "head_dim": 64, "eos_token_id": None}
    for name, model in [
        (DECODER, transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, **heads))),
        (MIXTURE, transformers.MixtralForCausalLM(transformers.MixtralConfig(**shape, **heads))),
        (ENCODER, transformers.BertModel(transformers.BertConfig(**shape))),
    ]:
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def _random(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.bfloat16) * shape[-1] ** -0.5


def linear(device):
    weights = ["weight", "wq", "wk", "wv", "w_gate", "w_up", "w_down", "w_head"]
    shapes = dict.fromkeys(weights, (WIDTH, WIDTH)) | dict.fromkeys(["x", "hidden"], (128, WIDTH))
    shapes |= dict.fromkeys(["bias", "gain"], (WIDTH,))
    return {name: _random(device, *shape) for name, shape in shapes.items()}


def weights(device):
    data, scales = _random(device, WIDTH, WIDTH).to(torch.float8_e4m3fn), torch.ones(2, 2, device=device)
    return linear(device) | {"state": {"up_proj.weight": data, "up_proj.weight_scale_inv": scales}}


def moe(device):
    x, router = _random(device, 16, WIDTH), _random(device, 32, WIDTH)
    ids, weights = wl.route(x @ router.T, 2)
    experts = {"gate_up": _random(device, 32, 128, WIDTH), "down": _random(device, 32, WIDTH, 64)}
    return {"x": x, "router": router, "ids": ids, "weights": weights, "name": MIXTURE, **experts}


def attention(device):
    q, k, v = _random(device, 3, 2, 4, 16, 64)
    first, last = torch.tensor([[0, 3], [16, 12]], device=device)
    return {"q": q, "k": k, "v": v, "first_real_token": first, "one_past_the_last": last}


def paged_attention(device):
    q, k, v = _random(device, 3, 2, 4, 128)
    k_pages, v_pages = _random(device, 2, 4, 16, 4, 128)
    cos, sin = _random(device, 2, 32, 64)
    q_gain, k_gain = _random(device, 2, 128)
    page_table, kv_lengths = torch.tensor([[0, 1], [2, 3]], device=device), torch.tensor([20, 7], device=device)
    slots, positions = torch.tensor([19, 38], device=device), kv_lengths - 1
    return locals()


def voxels(device):
    first, second, third = (_random(device, 16, 16, size, size, size) for size in (3, 3, 2))
    coordinates = (torch.rand(2, 8, 8, 8, device=device) < 0.2).nonzero()
    features, bias = _random(device, len(coordinates), 16), _random(device, 16)
    return locals()


def int8(device):
    layers = [nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    loader = torch.randn(2, 4, 3, 32, 32, device=device)
    return {"model": nn.Sequential(*layers).to(device), "loader": list(loader), "images": loader[0].half()}


def language_model(device):
    model = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.bfloat16).to(device)
    model.generation_config.max_new_tokens = 2
    return {"model": model, "inputs": {"input_ids": torch.arange(8, device=device)[None]}, "name": DECODER}


# By page, or by the section from which on they apply.
PREAMBLES = {
    "attention": attention,
    "attention#wlpaged_attention": paged_attention,
    "int8": int8,
    "linear": linear,
    "models": language_model,
    "moe": moe,
    "pipelines": linear,
    "runtime": linear,
    "transformers": language_model,
    "voxels": voxels,
    "weights": weights,
}
IMPORTS = {"os": os, "torch": torch, "dist": dist, "wl": wl}
