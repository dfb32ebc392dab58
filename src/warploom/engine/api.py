"""`wl.Engine`."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import EllipsisType
from typing import Any, Self

import torch

from warploom.comm.api import Communicator
from warploom.engine import generation_config, options
from warploom.engine.generation_config import Defaults
from warploom.engine.guard import WeightGuard
from warploom.engine.lockstep import Lockstep
from warploom.engine.options import Sampling, listed
from warploom.engine.request import Job, Request, Result, Terms
from warploom.engine.scheduler import Scheduler
from warploom.engine.sizing import Limits, prepare, prepare_shard
from warploom.engine.team import join
from warploom.engine.text import Codec, copy_tokenizer, load_tokenizer
from warploom.engine.warmup import make_runner, make_sharded_runner
from warploom.engine.worker import Worker
from warploom.formats.registry import check_scheme
from warploom.models.loader import open_source
from warploom.models.watch import ModelWatch
from warploom.runtime.checks import check_flag

Prompt = str | Sequence[int]
Unset = EllipsisType


class Engine:
    """Generates with a Llama, Mistral, Mixtral, Qwen2, Qwen3 or Qwen3-MoE model, for any number of callers at once.

    model_or_name: a loaded Transformers model, whose weights are shared, or a name or folder of safetensors.
    group: shards the model over these ranks, each of which must make the same engine and the same calls.
    quantize: "w8a16", "w8a8" or "fp8". The engine then runs a snapshot of its own, and shares nothing.
    tokenizer: the engine keeps a copy. By default the one that the model's name or folder has, if any.
    max_batch: the most requests that run at once.
    kv_cache_bytes: by default enough for `max_batch` full contexts, but at most half of the GPU's free memory.
    max_step_tokens: the most tokens that a step computes. Longer prompts go in chunks.
    prefix_cache: whether requests that begin alike share pages.
    """

    def __init__(
        self,
        model_or_name: Any,
        *,
        group: "torch.distributed.ProcessGroup | Communicator | None" = None,
        quantize: str | None = None,
        tokenizer: Any = None,
        max_batch: int = 64,
        kv_cache_bytes: int | None = None,
        max_step_tokens: int = 2304,
        prefix_cache: bool = True,
    ) -> None:
        team = join(group)
        with team.setting_up() if team else contextlib.nullcontext():
            if quantize is not None:
                check_scheme(quantize, "quantize")
            if tokenizer is not None and not hasattr(tokenizer, "get_vocab"):
                raise TypeError(f"tokenizer must be a Transformers tokenizer, not {type(tokenizer).__name__}")
            limits = Limits.checked(max_batch, kv_cache_bytes, max_step_tokens)
            check_flag("prefix_cache", prefix_cache)
            source = open_source(model_or_name, team.comm.device if team and team.comm else None)
            generation = source.module.generation_config if source.module else generation_config.read(source.name)
            given = source, quantize, limits
            model, self._sizes = prepare_shard(*given, team, prefix_cache) if team else prepare(*given)
            self._vocabulary, self._positions = model.spec.vocabulary, model.spec.context
            self._defaults = Defaults(source.config, generation)
            self._codec, self._why_no_codec = None, ""
            try:
                own = load_tokenizer(source.name) if tokenizer is None else copy_tokenizer(tokenizer)
                self._codec = Codec(own)
            except ValueError as error:
                self._why_no_codec = str(error)
            self._watch = ModelWatch(source.module) if source.module and not quantize else None
            with torch.inference_mode():
                runner = make_sharded_runner(model, self._sizes, team) if team else make_runner(model, self._sizes)
                if self._watch and model.device.type == "cuda":  # loads its kernel
                    with runner.queue.warming_up():
                        self._watch.checksum()
        self._model = model
        self._queue = runner.queue
        scheduler = Scheduler(self._sizes.pages, self._sizes.max_batch, self._sizes.max_step_tokens, prefix_cache)
        guard = WeightGuard(self._watch, scheduler, team.link.exchange if team else None) if self._watch else None
        parts = runner, scheduler, source.name or source.config.model_type, guard
        self._worker = Lockstep(*parts, team) if team else Worker(*parts)
        weakref.finalize(self, self._worker.abandon).atexit = False

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int | Unset | None = ...,
        temperature: float | Unset | None = ...,
        ignore_eos: bool = False,
        *,
        top_k: int | Unset | None = ...,
        top_p: float | Unset | None = ...,
        repetition_penalty: float | Unset | None = ...,
        seed: int | Sequence[int] | None = None,
        stop: str | Iterable[str] | Unset | None = ...,
        stop_token_ids: Iterable[int] | None = None,
        **turned_off: None,
    ) -> list[Result]:
        """A result for each prompt, which is a string or a list of token ids. If any is refused, none runs.

        An option that is left out comes from the model's generation_config, and None turns it off.

        max_new_tokens: by default the generation_config's or else 256, or as many as fit.
        temperature: 0 is greedy. Otherwise top_k and then top_p narrow the draw.
        repetition_penalty: above 1, makes the tokens of the prompt and of the answer so far less likely.
        seed: for every prompt, or a list of one for each. By default each gets a random one.
        stop, stop_token_ids: strings and tokens that end a request, as the model's EOS does unless it is ignored.
        turned_off: options of the generation_config that the engine lacks, and otherwise refuses.
        """
        with self._worker.checking_call():
            sampling = self._defaults.sampling(temperature, top_k, top_p, repetition_penalty, turned_off)
            terms = self._terms(sampling, ignore_eos, stop, stop_token_ids)
            given = listed("prompts", prompts, "strings or of token-id lists")
            seeds = options.seeds(seed, len(given))
            jobs = [
                self._job(f"prompts[{at}]", each, max_new_tokens, seeds[at], terms) for at, each in enumerate(given)
            ]
        try:
            self._worker.add(jobs)
            return [Request(job, self._worker).result() for job in jobs]
        except BaseException:
            self._worker.cancel(*jobs)
            raise

    def submit(
        self,
        prompt: Prompt,
        max_new_tokens: int | Unset | None = ...,
        temperature: float | Unset | None = ...,
        ignore_eos: bool = False,
        *,
        top_k: int | Unset | None = ...,
        top_p: float | Unset | None = ...,
        repetition_penalty: float | Unset | None = ...,
        seed: int | None = None,
        stop: str | Iterable[str] | Unset | None = ...,
        stop_token_ids: Iterable[int] | None = None,
        **turned_off: None,
    ) -> Request:
        """Start one request, with the options of `generate`, and return at once."""
        with self._worker.checking_call():
            sampling = self._defaults.sampling(temperature, top_k, top_p, repetition_penalty, turned_off)
            terms = self._terms(sampling, ignore_eos, stop, stop_token_ids)
            job = self._job("prompt", prompt, max_new_tokens, options.seeds(seed, 1)[0], terms)
        self._worker.add([job])
        return Request(job, self._worker)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No step runs inside, so the model's weights may be written in place while there are requests.

        Those requests keep their tokens, and go on as if the new weights had read them all.
        """
        with self._worker.paused():
            try:
                yield
            finally:
                self._queue.follow_caller()

    def close(self) -> None:
        """Cancel every request and free the cache. Dropping the engine frees it too, once its requests have ended."""
        self._worker.close()
        self._watch = self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _need_codec(self, name: str) -> Codec:
        if self._codec is None:
            raise ValueError(f"{name} is text, which needs a tokenizer, but {self._why_no_codec}: pass tokenizer=")
        return self._codec

    def _terms(self, sampling: Sampling, ignore_eos: Any, stop: Any, stop_ids: Any) -> Terms:
        check_flag("ignore_eos", ignore_eos)
        stop_ids = [] if stop_ids is None else listed("stop_token_ids", stop_ids, "token ids")
        stop_tokens = frozenset(options.token_ids("stop_token_ids", stop_ids, self._vocabulary))
        stop_name, stop = self._defaults.choose("stop", stop)
        if stops := options.stop_strings(stop):
            stop_tokens |= self._need_codec(stop_name).special_stops(stops, self._positions)
        if not ignore_eos:
            stop_tokens |= self._defaults.eos | (self._codec.end_tokens if self._codec else frozenset())
        version = watch.version() if (watch := self._watch) else 0
        if watch and self._worker.in_gap(version):
            self._queue.follow_caller()
        return Terms(sampling, stop_tokens, stops, self._codec, version)

    def _job(self, name: str, prompt: Any, max_new_tokens: Any, seed: int, terms: Terms) -> Job:
        if isinstance(prompt, str):
            prompt = self._need_codec(name).encode(name, prompt, self._positions) if prompt else []
        tokens = listed(name, prompt, "token ids, or a string")
        if not tokens:
            raise ValueError(f"{name} is empty")
        limits = {"the model's context is": self._positions, "kv_cache_bytes holds": self._sizes.context}
        most = self._defaults.new_tokens(max_new_tokens, name, len(tokens), limits)
        return Job(name, options.token_ids(name, tokens, self._vocabulary), most, seed, terms)
