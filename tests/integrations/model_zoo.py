"""Tiny random models, and checks on what the backend makes of them."""

import copy
import re

import torch
import transformers as hf

from warploom.ops.linear.api import LinearCall
from warploom.patching.accuracy import float_tensors, largest_error

WIDTH, VOCABULARY, LAYERS = 128, 96, 2
_COMMON = dict(hidden_size=WIDTH, intermediate_size=192, num_hidden_layers=LAYERS, num_attention_heads=2)
_TOKENS = dict(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=None, pad_token_id=0)
_DECODER = _COMMON | _TOKENS | dict(num_key_value_heads=1, head_dim=64)
_T5 = dict(d_model=WIDTH, d_ff=192, d_kv=64, num_heads=2, feed_forward_proj="gated-gelu", decoder_start_token_id=0)
MODELS = {
    "bert": ("BertModel", _COMMON | _TOKENS),
    "gpt2": ("GPT2LMHeadModel", _COMMON | _TOKENS),
    "llama": ("LlamaForCausalLM", _DECODER | dict(tie_word_embeddings=True)),
    "gemma2": ("Gemma2ForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", _DECODER | dict(sliding_window=4)),
    "mixtral": ("MixtralForCausalLM", _DECODER | dict(num_local_experts=4)),
    "gpt_oss": ("GptOssForCausalLM", _DECODER | dict(sliding_window=4, num_local_experts=2, num_experts_per_tok=2)),
    "t5": ("T5ForConditionalGeneration", _T5 | _TOKENS | dict(num_layers=LAYERS)),
    "vit": ("ViTModel", _COMMON | dict(image_size=16, patch_size=8)),
}


def build(name, dtype=torch.bfloat16, device="cpu", **changes):
    kind, settings = MODELS[name]
    kind = getattr(hf, kind)
    model = kind(kind.config_class(**settings | changes))
    for label, values in model.named_parameters():  # fresh biases and norms do nothing, which would hide a lost one
        if values.dim() == 1:
            values.data.normal_(label.endswith("weight") and name != "gemma2", 0.2)
        elif name != "t5":
            values.data.normal_(0, WIDTH**-0.5)
    return model.eval().to(device, dtype)


def example(name, batch=2, length=7, dtype=torch.bfloat16, device="cpu"):
    if name == "vit":
        return {"pixel_values": torch.randn(batch, 3, 16, 16).to(device, dtype)}
    ids = torch.randint(2, VOCABULARY, (batch, length)).to(device)
    return {"input_ids": ids, "use_cache": False} | ({"decoder_input_ids": ids[:, 1:].clone()} if name == "t5" else {})


def assert_accurate(found, stock, exact):
    """At most twice PyTorch's own error in the same dtype, plus one rounding of the output."""
    for ours, theirs, truth in zip(*map(float_tensors, (found, stock, exact)), strict=True):
        assert ours.dtype == theirs.dtype
        rounding = torch.finfo(ours.dtype).eps / 2 * float(truth.abs().max())
        assert largest_error(ours, truth) <= 2 * largest_error(theirs, truth) + rounding


def check_model(fast, stock, inputs):
    wide = {key: item.float() if float_tensors(item) else item for key, item in inputs.items()}
    assert_accurate(fast(**inputs), stock(**inputs), copy.deepcopy(stock).float()(**wide))


def check_tokens(stock, tokens, prompt):
    """Each new token is the fp32 model's best, to within the error that the accuracy rule allows two logits."""
    if stock.config.is_encoder_decoder:
        inputs, start = {"input_ids": prompt, "decoder_input_ids": tokens[:, :-1]}, 0
    else:
        inputs, start = {"input_ids": tokens[:, :-1]}, prompt.shape[1] - 1
    exact = copy.deepcopy(stock).float()(**inputs).logits[:, start:]
    allowed = 2 * largest_error(stock(**inputs).logits[:, start:], exact)
    chosen = exact.gather(2, tokens[:, start + 1 :, None])[..., 0]
    assert float((exact.amax(-1) - chosen).max()) <= 2 * allowed


def calls(graph):
    """The products and warploom's operators in a graph, each linear call spelled by its arguments."""
    found = []
    for node in graph.nodes:
        name = str(node.target)
        if name == "warploom.linear.default":
            call = LinearCall.from_node(node)
            norm, blocks = call.norm, len(call.weights)
            parts = [
                norm and ("layer" if norm._centre else f"rms{norm.offset:g}" if norm.offset else "rms"),
                "linear" if blocks == 1 else f"linear{blocks}",
                call.biases and "bias",
                call.activation,
                call.gated and "gate",
                (call.scale or call.factor) is not None and "scale",
                call.residual and "residual",
                call.program and "program",
            ]
            found.append("+".join(filter(None, parts)))
        elif name == "warploom.norm.default":
            found.append("norm")
        elif match := re.fullmatch(r"aten\.(mm|addmm)\.default", name):
            found.append(match[1])
    return found


def work(graph):
    """The names of all operators that are more than views."""
    nodes = [node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    names = [node.target._opname for node in nodes if not node.target.is_view]
    return ["sdpa" if "scaled_dot_product" in name else name for name in names if name != "sym_size"]


BERT_LAYER = ["linear3+bias", "linear+bias+residual", "norm", "linear+bias+gelu", "linear+bias+residual", "norm"]
_LLAMA = ["rms+linear3", "linear+residual", "rms+linear2+silu+gate", "linear+residual"]
_PRE_NORM = ["linear+bias+residual", "layer+linear+bias+{}", "linear+bias+residual"]
EXPECTED = {
    "bert": [*BERT_LAYER * LAYERS, "linear+bias+program"],
    "gpt2": [*[item.format("gelu_tanh") for item in ("layer+linear+bias", *_PRE_NORM)] * LAYERS, "layer+linear"],
    "llama": [*_LLAMA * LAYERS, "rms+linear"],
    "gemma2": [*["rms1+linear3", "linear", "rms1+linear2+gelu_tanh+gate", "linear"] * LAYERS, "rms1+linear+program"],
    "qwen3": [*_LLAMA * LAYERS, "rms+linear"],
    "vit": [
        *[item.format("gelu") for item in ("layer+linear3+bias", *_PRE_NORM)] * LAYERS,
        "norm",
        "linear+bias+program",
    ],
}
_T5_ATTENTION, _T5_MLP = ["rms+linear3", "linear+residual"], ["rms+linear2+gelu_tanh+gate", "linear+residual"]
EXPECTED["t5"] = [
    *[*_T5_ATTENTION, *_T5_MLP] * LAYERS,
    "norm",
    *[*_T5_ATTENTION, "rms+linear", f"linear{2 * LAYERS}", "linear+residual", *_T5_MLP],
    *[*_T5_ATTENTION, "rms+linear", "linear+residual", *_T5_MLP] * (LAYERS - 1),
    "linear",  # T5 scales the last norm's result
]
