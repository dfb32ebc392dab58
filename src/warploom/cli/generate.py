"""`warploom generate`."""

import argparse
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from warploom.bench import Refusal, one_line, progress, refusing
from warploom.cli import options
from warploom.cli.output import Outcome
from warploom.cli.prompts import OPTIONS, Prompt, read_prompts

if TYPE_CHECKING:
    from warploom.engine.chat import Chat
    from warploom.engine.request import Request
    from warploom.engine.text import Codec

EXAMPLE = "Explain in a few sentences why the sky is blue."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_engine(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated (default: an example)")
    source.add_argument("--prompts", type=Path, metavar="FILE", help="one a line: plain text, or JSON in a .jsonl file")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message for the chat template")
    form.add_argument("--raw", action="store_true", help="continue the text as it is, with no chat template")
    group = parser.add_argument_group("requests", "An option left out comes from the model's generation_config.")
    add = group.add_argument
    add("--max-new-tokens", type=options.positive, metavar="N", help="default: the model's, or else 256")
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=options.positive, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest that hold P")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, makes tokens that have come before less likely")
    add("--seed", type=int, help="for every prompt (default: a random one for each)")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="carry on past the model's end token")
    add("--without", action="append", default=[], metavar="NAME", help="turn off one, such as top_k; may be repeated")
    parser.set_defaults(stdout=sys.stdout)  # while a command runs, sys.stdout is stderr


def _prompts(arguments: argparse.Namespace) -> list[Prompt]:
    """Each with the command line's options, where it has none of its own."""
    if arguments.prompts:
        prompts = read_prompts(Path(os.path.expanduser(arguments.prompts)))
    else:
        prompts = [Prompt(f"prompt {number}", text) for number, text in enumerate(arguments.prompt or [EXAMPLE], 1)]
    if empty := [prompt.place for prompt in prompts if not prompt.text.strip()]:
        raise Refusal(f"{empty[0]} is empty")
    shared = options.given(arguments, OPTIONS)
    for name in (name.replace("-", "_") for name in arguments.without):
        if shared.setdefault(name, None) is not None:
            raise Refusal(f"{name} has a value, but is also named by --without")
    return [prompt._replace(options={**shared, **prompt.options}) for prompt in prompts]


def _encode(
    codec: "Codec", chat: "Chat | None", prompt: Prompt, context: int, arguments: argparse.Namespace
) -> list[int]:
    system = arguments.system if prompt.system is None else prompt.system
    if chat:
        messages = [] if system is None else [{"role": "system", "content": system}]
        return chat.encode("the prompt", [*messages, {"role": "user", "content": prompt.text}])
    if system is not None:
        why = "--raw leaves it out" if arguments.raw else f"{arguments.model} has none"
        raise ValueError(f"a system message needs a chat template, and {why}")
    return codec.encode("the prompt", prompt.text, context)


def _limit(model: Any, results: list[dict[str, Any]], max_batch: int) -> float | None:
    """Tokens a second, if decoding took only the time to read the weights each step and each token's state."""
    from warploom.engine.layout import step_bytes
    from warploom.runtime.target import describe

    counts = [len(result["token_ids"]) - 1 for result in results]
    if model.device.type != "cuda" or not sum(counts):
        return None
    steps = max(*counts, sum(counts) / max_batch)
    lengths = Counter(r["prompt_tokens"] + n for r in results for n in range(1, len(r["token_ids"])))
    layers = Counter(model.spec.state_specs(model.shard))
    state = sum(layers[spec] * lengths[n] * step_bytes(spec, n, model.dtype) for spec in layers for n in lengths)
    read = steps * model.step_bytes(sum(counts) / steps) + state
    return sum(counts) * describe(model.device.index).read_bandwidth / read


def _answer(prompt: Prompt, request: "Request", out: TextIO | None) -> dict[str, Any]:
    """Write it as it comes. A request that fails is reported, and costs no other its answer."""
    try:
        if out:
            try:
                for piece in request.stream():
                    print(piece.text, end="", file=out, flush=True)
            finally:
                print(file=out, flush=True)
        result = request.result()
        return {"token_ids": result.token_ids, "text": result.text, "finish_reason": result.finish_reason}
    except RuntimeError as error:
        progress(f"{prompt.place} failed: {one_line(error)}")
        return {"token_ids": [], "text": None, "finish_reason": "error", "error": one_line(error)}


def _follow(prompts: list[Prompt], requests: "list[Request]", out: TextIO | None) -> Iterator[dict[str, Any]]:
    for index, (prompt, request) in enumerate(zip(prompts, requests, strict=True)):
        if out and len(prompts) > 1:
            print("\n" * bool(index) + f"> {prompt.text}", file=out, flush=True)
        yield _answer(prompt, request, out)
        if not out:
            progress(f"[{index + 1}/{len(prompts)}] generated")


def _summary(data: dict[str, Any]) -> str:
    if not data["tokens"]:
        return "No prompt was answered."
    rate, limit = data["tokens_per_second"], data["limit_tokens_per_second"]
    line = f"{data['tokens']} tokens in {data['seconds']:.2f} s, the first after {data['first_token_seconds']:.3f} s."
    if rate is None:
        return line
    if limit is None:
        return f"{line} Decoding ran at {rate:.1f} tokens/s on the CPU, so there is no GPU's limit to compare."
    card = data["machine"]["card"]
    return f"{line} Decoding ran at {rate:.1f} tokens/s: {rate / limit:.0%} of the {limit:.0f} that {card} allows."


def _generate(arguments: argparse.Namespace, prompts: list[Prompt]) -> dict[str, Any]:
    import torch

    from warploom.bench import machine, models
    from warploom.engine import generation_config
    from warploom.engine.api import Engine
    from warploom.engine.chat import find_chat
    from warploom.engine.inputs import InputProcessor
    from warploom.engine.startup import context_of
    from warploom.engine.text import Codec, load_tokenizer
    from warploom.models.checkpoint import Checkpoint

    # All that can be refused without the weights, before the wait for them.
    revision, max_context = arguments.revision, arguments.max_context
    name = models.find(arguments.model, arguments.dtype, quantized=True, revision=revision).name
    checkpoint = Checkpoint(name, dtype=arguments.dtype and getattr(torch, arguments.dtype), revision=revision)
    context, generation = context_of(checkpoint, max_context), generation_config.read(name, revision)
    codec, encoded = Codec(tokenizer := load_tokenizer(name, revision), name, revision), []
    chat = None if arguments.raw else find_chat(codec, context)
    with refusing(TypeError):  # of a value in the generation_config
        inputs = InputProcessor(checkpoint.config, generation, codec, context, context, max_context)
    for prompt in prompts:
        with options.refusing_request(f"{prompt.place}: "):
            encoded.append(_encode(codec, chat, prompt, context, arguments))
            inputs.requests({"the prompt": encoded[-1]}, **prompt.options)

    progress(f"Loading {name}, and starting the engine ...")
    batch = min(arguments.max_batch, len(prompts))
    sizes = {"max_batch": batch, "kv_cache_bytes": arguments.kv_cache_bytes, "max_context": max_context}
    sizes["host_cache_bytes"] = arguments.host_cache_bytes
    with Engine(checkpoint, quantize=arguments.quantize, tokenizer=tokenizer, **sizes) as engine:
        model, requests, start = engine._model, [], time.perf_counter()
        for prompt, tokens in zip(prompts, encoded, strict=True):
            with options.refusing_request(f"{prompt.place}: "):
                requests.append(engine.submit(tokens, **prompt.options))
        if not (arguments.prompt or arguments.prompts):
            progress(f"With no --prompt, asking: {EXAMPLE}")
        answers = list(_follow(prompts, requests, None if arguments.json else arguments.stdout))
        end = time.perf_counter()
    # The engine's own clock: with many prompts, tokens come long before the last is submitted.
    first = min(filter(None, (request._state.first_token_at for request in requests)), default=end)
    results = [
        {"id": prompt.id, "prompt": prompt.text, "prompt_tokens": len(tokens), **answer}
        for prompt, tokens, answer in zip(prompts, encoded, answers, strict=True)
    ]
    answered = [result for result in results if "error" not in result]
    total = sum(len(result["token_ids"]) for result in answered)
    return {
        "model": name,
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantize": "+".join(checkpoint.importer.schemes if checkpoint.importer else ()) or arguments.quantize,
        "machine": machine.describe_machine(),
        "results": results,
        "tokens": total,
        "seconds": end - start,
        "first_token_seconds": first - start,
        "tokens_per_second": (total - len(answered)) / (end - first) if total > len(answered) else None,
        "limit_tokens_per_second": _limit(model, answered, batch),
    }


@refusing(ValueError)  # how the engine refuses
def run(arguments: argparse.Namespace) -> Outcome:
    data = _generate(arguments, _prompts(arguments))
    progress(_summary(data))  # stdout holds only the text
    return Outcome(data, [], failed=any("error" in result for result in data["results"]))
