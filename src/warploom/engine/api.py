"""`wl.Engine`."""

import os
import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch

from warploom.engine import loading, options
from warploom.engine.model import page_bytes
from warploom.engine.options import Sampling, listed, whole
from warploom.engine.pages import PAGE_TOKENS, pages_for
from warploom.engine.request import Job, Request, Result, Terms
from warploom.engine.runner import Sizes
from warploom.engine.scheduler import Scheduler
from warploom.engine.text import Codec, load_tokenizer
from warploom.engine.warmup import make_runner
from warploom.engine.watch import ModelWatch
from warploom.engine.worker import Worker
from warploom.ops.checks import MAX_EXTENT, check_flag
from warploom.runtime.device import free_bytes

Prompt = str | Sequence[int]
MOST_BATCH, MOST_STEP_TOKENS = 1024, 65536
_CPU_CACHE_BYTES = 1 << 30


def _sizes(model: Any, max_batch: int, kv_cache_bytes: int | None, max_step_tokens: int) -> Sizes:
    context, each = model.config.max_position_embeddings, page_bytes(model)
    on_gpu = model.device.type == "cuda"
    room = free_bytes(model.device) if on_gpu else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if kv_cache_bytes is None:
        kv_cache_bytes = min(room // 2 if on_gpu else _CPU_CACHE_BYTES, max_batch * pages_for(context) * each)
    elif kv_cache_bytes > room:
        raise ValueError(f"kv_cache_bytes is {kv_cache_bytes}, but {model.device} has room for at most {room}")
    if not 1 <= (pages := kv_cache_bytes // each) <= MAX_EXTENT // PAGE_TOKENS:
        raise ValueError(
            f"kv_cache_bytes is {kv_cache_bytes}, but must hold 1 to {MAX_EXTENT // PAGE_TOKENS} pages, "
            f"which take {each} bytes each in this model"
        )
    context = min(context, pages * PAGE_TOKENS)
    return Sizes(pages, context, max_batch, min(max_step_tokens, max_batch * context))


class Engine:
    """Generates with a Llama, Mistral, Qwen2 or Qwen3 model, for any number of callers at once.

    model_or_name: a loaded Transformers model, whose weights are shared, or a name or folder of safetensors.
    tokenizer: by default the one that the model's name or folder has, if any.
    max_batch: the most requests that run at once.
    kv_cache_bytes: by default enough for `max_batch` full contexts, but at most half of the GPU's free memory.
    max_step_tokens: the most tokens that a step computes. Longer prompts go in chunks.
    prefix_cache: whether requests that begin alike share pages.
    """

    def __init__(
        self,
        model_or_name: Any,
        *,
        group: None = None,
        quantize: None = None,
        tokenizer: Any = None,
        max_batch: int = 64,
        kv_cache_bytes: int | None = None,
        max_step_tokens: int = 2304,
        prefix_cache: bool = True,
    ) -> None:
        if group is not None:
            raise ValueError("group must be None: this version's engine runs on one device")
        if quantize is not None:
            raise ValueError(f"quantize is {quantize!r}, but must be None: this version has no quantised kernels")
        if tokenizer is not None and not hasattr(tokenizer, "get_vocab"):
            raise TypeError(f"tokenizer must be a Transformers tokenizer, not {type(tokenizer).__name__}")
        max_batch = whole("max_batch", max_batch, 1, MOST_BATCH + 1)
        max_step_tokens = whole("max_step_tokens", max_step_tokens, 1, MOST_STEP_TOKENS + 1)
        if max_step_tokens < max_batch:
            raise ValueError(f"max_step_tokens is {max_step_tokens}, but must be at least max_batch, {max_batch}")
        kv_cache_bytes = None if kv_cache_bytes is None else whole("kv_cache_bytes", kv_cache_bytes, 1)
        check_flag("prefix_cache", prefix_cache)

        model = loading.load(model_or_name) if isinstance(model_or_name, str | os.PathLike) else model_or_name
        loading.check_model(model)
        self._sizes = sizes = _sizes(model, max_batch, kv_cache_bytes, max_step_tokens)
        self._vocabulary, self._positions = model.config.vocab_size, model.config.max_position_embeddings
        eos = model.generation_config.eos_token_id
        self._eos = frozenset(() if eos is None else torch.as_tensor(eos).flatten().tolist())
        self._prefix_cache = prefix_cache
        self._codec, self._why_no_codec = None, ""
        try:
            self._codec = Codec(load_tokenizer(model.name_or_path) if tokenizer is None else tokenizer)
        except ValueError as error:
            self._why_no_codec = str(error)
        with torch.inference_mode():
            runner = make_runner(model, sizes)
        self._watch: ModelWatch | None = ModelWatch(model)
        scheduler = Scheduler(sizes.pages, sizes.max_batch, sizes.max_step_tokens)
        self._worker = Worker(runner, scheduler, model.name_or_path or model.config.model_type)
        weakref.finalize(self, self._worker.abandon).atexit = False

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | Sequence[int] | None = None,
        stop: str | Iterable[str] | None = None,
        stop_token_ids: Iterable[int] | None = None,
    ) -> list[Result]:
        """A result for each prompt, which is a string or a list of token ids. If any is refused, none runs.

        temperature: 0 is greedy. Otherwise top_k and then top_p narrow the draw.
        seed: for every prompt, or a list of one for each. By default each gets a random one.
        stop, stop_token_ids: strings and tokens that end a request, as the model's EOS does unless it is ignored.
        """
        terms = self._terms(max_new_tokens, temperature, ignore_eos, top_k, top_p, stop, stop_token_ids)
        given = listed("prompts", prompts, "strings or of token-id lists")
        seeds = options.seeds(seed, len(given))
        jobs = [Job(self._tokens(f"prompts[{at}]", prompt, terms), seeds[at], terms) for at, prompt in enumerate(given)]
        try:
            self._worker.add(jobs)
            return [Request(job, self._worker.cancel).result() for job in jobs]
        except BaseException:
            self._worker.cancel(*jobs)
            raise

    def submit(
        self,
        prompt: Prompt,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        stop_token_ids: Iterable[int] | None = None,
    ) -> Request:
        """Start one request, with the options of `generate`, and return at once."""
        terms = self._terms(max_new_tokens, temperature, ignore_eos, top_k, top_p, stop, stop_token_ids)
        job = Job(self._tokens("prompt", prompt, terms), options.seeds(seed, 1)[0], terms)
        self._worker.add([job])
        return Request(job, self._worker.cancel)

    def close(self) -> None:
        """Cancel every request and free the cache. Dropping the engine frees it too, once its requests have ended."""
        self._worker.close()
        self._watch = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _need_codec(self, name: str) -> Codec:
        if self._codec is None:
            raise ValueError(f"{name} is text, which needs a tokenizer, but {self._why_no_codec}: pass tokenizer=")
        return self._codec

    def _terms(
        self, max_new_tokens: Any, temperature: Any, ignore_eos: Any, top_k: Any, top_p: Any, stop: Any, stop_ids: Any
    ) -> Terms:
        if (watch := self._watch) is None:
            raise RuntimeError("the engine is closed")
        check_flag("ignore_eos", ignore_eos)
        stop_ids = [] if stop_ids is None else listed("stop_token_ids", stop_ids, "token ids")
        stop_tokens = frozenset(options.token_ids("stop_token_ids", stop_ids, self._vocabulary))
        if stops := options.stop_strings(stop):
            stop_tokens |= self._need_codec("stop").special_stops(stops, self._positions)
        version = watch.version(read=self._prefix_cache and self._worker.idle)  # weights change only while it is idle
        return Terms(
            whole("max_new_tokens", max_new_tokens, 1),
            Sampling.checked(temperature, top_k, top_p, self._vocabulary),
            stop_tokens if ignore_eos else stop_tokens | self._eos,
            stops,
            self._codec,
            version if self._prefix_cache else None,
        )

    def _tokens(self, name: str, prompt: Any, terms: Terms) -> "array[int]":
        if isinstance(prompt, str):
            prompt = self._need_codec(name).encode(name, prompt, self._positions) if prompt else []
        tokens = listed(name, prompt, "token ids, or a string")
        if not tokens:
            raise ValueError(f"{name} is empty")
        options.check_length(name, len(tokens), terms.max_new_tokens, self._positions)
        options.check_length(name, len(tokens), terms.max_new_tokens, self._sizes.context, "kv_cache_bytes holds")
        return options.token_ids(name, tokens, self._vocabulary)
