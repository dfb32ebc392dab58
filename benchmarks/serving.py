"""`warploom serve` against its targets, on Llama-8B with random weights: python benchmarks/serving.py

The model and a made-up vocabulary are written to a temporary folder; --model takes a real checkpoint's in its place.
A rate is the best of three runs, and includes the prefill. It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import gc
import random
import re
import statistics
import string
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import tokenizers
import torch
import transformers
from engine import COMMON, SIZES
from safetensors.torch import load_file

import warploom as wl
from warploom.bench.serving import WORDS, Load, measure, random_prompt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 1024}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
CONFIGS = {name: COMMON | size for name, size in SIZES.items()} | {"tiny": TINY}
TRIES, ROUNDS, MIB = 3, 5, 1 << 20
FLAT_MIB = 16  # of growth after the first round: 400 bytes for each later request of 50,000
# It cannot close within an answer's length, so answers are as long as the plain ones.
RECORD = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}}}
SCHEMA = {"type": "array", "minItems": 100, "items": RECORD | {"required": ["name", "age"]}}

Row = tuple[str, str, bool]  # what was measured, its target, and whether that is met


class Server(NamedTuple):
    url: str
    process: psutil.Process

    def run(self, load: Load) -> dict[str, Any]:
        found = measure(self.url, load)
        if found["errors"]:
            raise RuntimeError(f"requests failed: {found['errors']}")
        return found

    def rate(self, load: Load) -> float:
        return max(self.run(load)["output_tokens_per_second"] for _ in range(TRIES))

    def resident_mib(self) -> float:
        return sum(each.memory_info().rss for each in (self.process, *self.process.children(recursive=True))) / MIB

    def cache_use(self) -> float:
        with urllib.request.urlopen(f"{self.url}/metrics") as reply:
            return float(re.findall(r"(?m)^warploom_engine_cache_use\S*{.*} (\S+)", reply.read().decode())[0])


def write_model(folder: Path, size: str) -> None:
    config = transformers.LlamaConfig(**CONFIGS[size], bos_token_id=None, eos_token_id=0)
    byte_level, draw = tokenizers.pre_tokenizers.ByteLevel, random.Random(0)
    tokens = dict.fromkeys(["<eos>", *sorted(byte_level.alphabet()), *WORDS, *(f"Ġ{word}" for word in WORDS)])
    while len(tokens) < config.vocab_size:
        word = "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 8)))
        tokens[draw.choice(("", "Ġ")) + word] = None
    vocabulary = {token: at for at, token in enumerate(tokens)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    made.pre_tokenizer, made.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token="<eos>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    tokenizer.save_pretrained(folder)
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


@contextlib.contextmanager
def serving(model: Path | str, **limits: int) -> Iterator[Server]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in limits.items()]
    command = [sys.executable, "-m", "warploom", "serve", str(model), "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if ready := re.match(r"Serving .* at (\S+)/v1", line):
                    break
            else:
                raise RuntimeError("the server did not start")
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            yield Server(ready[1], psutil.Process(process.pid))
        finally:
            process.terminate()


def without_server(folder: Path, limits: dict[str, int], load: Load) -> tuple[float, float]:
    """Tokens a second, and one request's milliseconds to its first token. It also warms the caches."""
    options = {"max_new_tokens": load.output_tokens, "temperature": 0, "ignore_eos": True}
    batches, firsts = [], []
    with wl.Engine(str(folder), **limits) as engine:
        for _ in range(TRIES):
            prompts, start = [random_prompt(load.prompt_tokens) for _ in range(load.requests)], time.perf_counter()
            engine.generate(prompts, **options)
            batches.append(time.perf_counter() - start)
        for _ in range(alone(load).requests):
            prompt, start = random_prompt(load.prompt_tokens), time.perf_counter()
            pieces = engine.submit(prompt, **options | {"max_new_tokens": alone(load).output_tokens}).stream()
            next(pieces)
            firsts.append(time.perf_counter() - start)
            list(pieces)
    return load.requests * load.output_tokens / min(batches), 1000 * statistics.median(firsts)


def alone(load: Load) -> Load:
    return replace(load, streams=1, requests=50, output_tokens=4)


def seconds_to_read(folder: Path) -> float:
    start = time.perf_counter()
    for path in folder.glob("*.safetensors"):
        load_file(path, device=DEVICE)
    return time.perf_counter() - start


def share(what: str, rate: float, whole: float, target: float) -> Row:
    return f"{what}: {rate:,.0f} of {whole:,.0f} tokens/s, {rate / whole:.1%}", f"{target:.0%}", rate >= target * whole


def soak(server: Server, requests: int, streams: int) -> Iterator[Row]:
    load = Load(streams=streams, requests=requests // ROUNDS, prompt_tokens=40, output_tokens=8, disconnect=0.5)
    resident, dropped = [], 0
    for _ in range(ROUNDS):
        dropped += server.run(load)["disconnected"]
        resident.append(server.resident_mib())
    sizes = ", ".join(f"{size:,.1f}" for size in resident)
    flat = resident[-1] - resident[0] <= FLAT_MIB
    yield f"{ROUNDS * load.requests:,} requests, {dropped:,} dropped: {sizes} MiB resident", "flat", flat
    server.run(replace(load, streams=1, requests=1, disconnect=0))  # by whose end the last to leave have been seen
    used = server.cache_use()
    yield f"Share of the cache held afterwards: {used:g}", "0", used == 0


def rows(folder: Path, load: Load, cache_bytes: int, soak_requests: int) -> Iterator[Row]:
    limits = {"max_batch": load.streams, "kv_cache_bytes": cache_bytes}
    rate, first = without_server(folder, limits, load)
    gc.collect()
    reading = seconds_to_read(folder)
    torch.cuda.empty_cache()
    start = time.perf_counter()
    with serving(folder, **limits) as server:
        server.run(replace(load, requests=1, output_tokens=1))
        beyond = time.perf_counter() - start - reading
        yield f"Command to first answer: {beyond:.1f} s beyond {reading:.1f} s of reading", "20 s", beyond <= 20
        yield share(f"{load.streams} streams", server.rate(load), rate, 0.92)
        added = server.run(alone(load))["milliseconds"]["first_token"]["p50"] - first
        yield f"One stream: {added:.2f} ms added to a first token of {first:.2f} ms", "3 ms", added <= 3
        few = replace(load, streams=32, requests=32)
        plain = server.rate(few)
        yield share("32 streams under a schema", server.rate(replace(few, schema=SCHEMA)), plain, 0.9)
        yield share("32 streams with 5 logprobs", server.rate(replace(few, logprobs=5)), plain, 0.9)
        yield from soak(server, soak_requests, load.streams)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=CONFIGS, default="8B", help="tiny tries this program, even on a CPU")
    parser.add_argument("--model", type=Path, metavar="FOLDER")
    parser.add_argument("--soak", type=int, default=50_000, metavar="REQUESTS")
    arguments = parser.parse_args()
    prompt, output, cache_bytes = (16, 8, 4 * MIB) if arguments.size == "tiny" else (128, 256, 16 << 30)
    load = Load(streams=256, requests=256, prompt_tokens=prompt, output_tokens=output)
    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU"
    print(f"{arguments.model or f'Llama-{arguments.size}'} on {machine}, {prompt} tokens in and {output} out")
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.model:
            write_model(Path(scratch), arguments.size)
        for found, target, met in rows(arguments.model or Path(scratch), load, cache_bytes, arguments.soak):
            print(f"{found} (target {target}: {'met' if met else 'MISSED'})", flush=True)
            missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
