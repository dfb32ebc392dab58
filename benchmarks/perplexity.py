"""Each scheme's change in a language model's perplexity: python benchmarks/perplexity.py [TEXT_FILE] [--model NAME].

The default text is the prose of the Python Language Reference (Python Software Foundation, PSF licence), as the
standard library ships it in pydoc_data. Without a GPU the operators run their PyTorch references.
"""

import argparse
import copy
import platform
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy

import warploom as wl
from warploom.bench import models, quantized
from warploom.formats.schemes import SCHEMES, layer_scheme
from warploom.patching.quantized import choose, convert, install


def python_reference() -> str:
    """Its long paragraphs, once each: no heading, list, table or code."""
    blocks = (block for _, topic in sorted(topics.items()) for block in topic.split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if block[:1].isupper() and len(block) > 300)
    return "\n\n".join(dict.fromkeys(prose))


def rounded(model: torch.nn.Module, scheme: str) -> torch.nn.Module:
    """As wl.optimize would, but that "mxfp4" takes every layer that "w4a16" does, since a model may have no experts."""
    for module, own in choose(model := copy.deepcopy(model), "w4a16" if scheme == "mxfp4" else scheme)[0].values():
        convert(module, scheme if own == "w4a16" else own)
    return model


def loaded(name: str, device: str) -> torch.nn.Module:
    model, packed = quantized.load(models.find(name, "bfloat16", quantized=True), device)
    for module, weights in packed.items():
        install(module, weights)
    return model.to(device)


def perplexities(model: torch.nn.Module, windows: torch.Tensor, head: Any = None) -> list[float]:
    """With the model's own head, and then with any other."""
    inputs, losses = [], []
    with model.lm_head.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        for tokens in windows:
            logits, last = [model(tokens[None], use_cache=False).logits], inputs.pop()
            logits += [wl.linear(last, head)] if head else []
            losses.append([cross_entropy(each[0, :-1].float(), tokens[1:]).item() for each in logits])
    return torch.tensor(losses).mean(0).exp().tolist()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs="*", choices=SCHEMES, default=SCHEMES, help="default: all")
    parser.add_argument("--checkpoints", nargs="*", default=[], help="names or folders of the model, quantised")
    parser.add_argument("--windows", type=int, default=8, help="each is scored apart (default: 8)")
    parser.add_argument("--length", type=int, default=512, help="tokens in a window (default: 512)")
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    text = arguments.text.read_text("utf-8-sig") if arguments.text else python_reference()
    tokens = transformers.AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)
    if len(tokens) < (wanted := arguments.windows * arguments.length):
        parser.error(f"the text has {len(tokens)} tokens, and the windows need {wanted}")
    windows = torch.tensor(tokens[:wanted], device=device).view(arguments.windows, -1)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
    source = arguments.text or f"the reference of Python {platform.python_version()}"
    print(f"{arguments.model} in bf16 on {device}: {len(windows)} windows of {arguments.length} tokens of {source}")
    (stock,) = perplexities(model, windows)
    print(f"stock: {stock:.3f}", flush=True)

    def show(label: str, found: list[float]) -> None:
        figures = (f"{each:.3f} ({each / stock - 1:+.2%})" for each in found)
        print(f"{label}: {'; with a tied head quantised too, as in wl.Engine, '.join(figures)}", flush=True)

    for scheme in arguments.schemes:
        own = layer_scheme(scheme, head=True, experts=False)
        show(scheme, perplexities(rounded(model, scheme), windows, own and wl.quantize(model.lm_head.weight, own)))
    for name in arguments.checkpoints:
        show(name, perplexities(loaded(name, device), windows))


if __name__ == "__main__":
    main()
