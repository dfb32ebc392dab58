"""`wl.Engine`."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from types import EllipsisType
from typing import Any, Self

import torch

from warploom.comm.api import Communicator
from warploom.engine import generation_config
from warploom.engine.chat import Chat, find_chat
from warploom.engine.client import ThreadClient
from warploom.engine.core import EngineCore
from warploom.engine.inputs import InputProcessor, listed
from warploom.engine.request import Request, RequestState, Result, inside_pause
from warploom.engine.startup import Limits, make_core, prepare
from warploom.engine.text import find_codec
from warploom.engine.tp_group import TPGroup, join
from warploom.formats.schemes import SCHEMES
from warploom.models.live import ModelWatch
from warploom.models.loader import open_source
from warploom.runtime.checks import choice

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Unset = EllipsisType


class Engine:
    """Generates with a language model of a family that the manual lists, for any number of callers at once.

    model_or_name: a loaded Transformers model, whose weights are shared, or a name or folder of safetensors.
    group: a process group or `Communicator` for tensor parallelism. Each rank makes the same engine and the same calls.
    dtype: in which a name or folder loads. By default fp16 if the checkpoint is, or else bf16, and fp32 on the CPU.
    revision: a branch, tag or commit of a Hugging Face name.
    max_context: the most tokens of a prompt and its answer, up to the model's own context, which is the default.
    quantize: "w8a16", "w8a8", "fp8", "w4a16" or "mxfp4". The engine then runs a snapshot, and shares nothing.
    tokenizer: the engine keeps a copy. By default that of the model's name or folder; with none, prompts are token ids.
    max_batch: the most requests that run at once, up to 1024. Others wait.
    kv_cache_bytes: on each rank. By default enough for `max_batch` full contexts, but at most half of the GPU's free
        memory, or 1 GiB on the CPU.
    host_cache_bytes: pinned memory for the pages that the cache evicts, which then need not be computed again.
    max_step_tokens: the most tokens that a step computes, from `max_batch` to 65536. Longer prompts go in chunks.
    prefix_cache: whether requests that begin alike share pages.
    """

    def __init__(
        self,
        model_or_name: Any,
        *,
        group: "torch.distributed.ProcessGroup | Communicator | None" = None,
        dtype: torch.dtype | str | None = None,
        revision: str | None = None,
        max_context: int | None = None,
        quantize: str | None = None,
        tokenizer: Any = None,
        max_batch: int = 64,
        kv_cache_bytes: int | None = None,
        host_cache_bytes: int = 0,
        max_step_tokens: int = 2304,
        prefix_cache: bool = True,
    ) -> None:
        tp = join(group)
        with tp.setting_up() if tp else contextlib.nullcontext():
            if quantize is not None:
                choice("quantize", quantize, SCHEMES)
            if tokenizer is not None and not hasattr(tokenizer, "get_vocab"):
                raise TypeError(f"tokenizer must be a Transformers tokenizer, not {type(tokenizer).__name__}")
            limits = Limits.checked(
                max_batch, kv_cache_bytes, max_step_tokens, prefix_cache, max_context, host_cache_bytes
            )
            source = open_source(model_or_name, tp.comm.device if tp and tp.comm else None, dtype, revision)
            generation = (
                source.module.generation_config
                if source.module
                else generation_config.read(source.name, source.revision)
            )
            model, sizes = prepare(source, quantize, limits, tp)
            codec = find_codec(tokenizer, source.name, source.revision)
            self._inputs = InputProcessor(
                source.config, generation, codec, model.spec.context, sizes.context, limits.max_context
            )
            watch = ModelWatch(source.module) if source.module and not quantize else None
            core = make_core(model, sizes, watch, tp)
            core.matchers.start = self._inputs.grammars.start
        self._model: Any = model
        self._drive(core, source.name or source.config.model_type, watch, tp)

    def _drive(self, core: EngineCore, name: str, watch: ModelWatch | None, tp: TPGroup | None) -> None:
        self._client = ThreadClient(core, name, watch, tp)
        weakref.finalize(self, self._client.abandon).atexit = False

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
        n: int = 1,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        min_p: float | Unset | None = ...,
        presence_penalty: float | Unset | None = ...,
        frequency_penalty: float | Unset | None = ...,
        logit_bias: Mapping[int, float] | Unset | None = ...,
        suppress_tokens: Iterable[int] | Unset | None = ...,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        **turned_off: None,
    ) -> list[Result]:
        """A result for each prompt, which is a string or a list of token ids. If any is refused, none runs.

        An option that is left out comes from the model's generation_config, and None turns it off.

        max_new_tokens: by default the generation_config's or else 256, and no more than fit. None is as many as fit.
        temperature: 0 is greedy, as is the default unless the generation_config sets do_sample.
        ignore_eos: carry on past the EOS ids of the tokenizer and the model.
        top_k, top_p: draw from the top_k likeliest tokens, and of those from the fewest that hold top_p.
        repetition_penalty: above 1, makes the tokens of the prompt and of the answer so far less likely.
        seed: 0 to 2**64 - 1, for every prompt, or a list of one for each. By default each gets a random one.
        stop, stop_token_ids: strings and tokens that end a request. A string may be a special token, but not hold one.
        n: so many results for each prompt, next to one another. They share its pages, and differ even under one seed.
        logprobs, prompt_logprobs: 0 to 20. Gives each token's logprob, and those of so many of the likeliest in its
            place. They are the model's own, whatever the other options.
        min_p: after top_k and top_p, keep only tokens that are at least this fraction as likely as the likeliest.
        presence_penalty, frequency_penalty: taken from the logits of the answer's tokens, once and for each use.
        logit_bias, suppress_tokens: numbers to add to the logits of some token ids, and ids that are never drawn.
        json_schema, regex: what the whole answer must match. {"type": "object"} is any JSON object.
        turned_off: options of the generation_config that the engine lacks, and otherwise refuses.
        """
        options = max_new_tokens, temperature, ignore_eos, top_k, top_p, repetition_penalty, seed, stop, stop_token_ids
        others = logprobs, prompt_logprobs, min_p, presence_penalty, frequency_penalty, logit_bias, suppress_tokens
        with self._client.checking_call():
            given = listed("prompts", prompts, "strings or of token-id lists")
            named = {f"prompts[{at}]": prompt for at, prompt in enumerate(given)}
            requests = self._inputs.requests(named, *options, *others, n, json_schema, regex, **turned_off)
        try:
            self._client.add(requests)
            return [Request(request, self._client).result() for request in requests]
        except BaseException:
            self._client.cancel(*requests)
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
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        min_p: float | Unset | None = ...,
        presence_penalty: float | Unset | None = ...,
        frequency_penalty: float | Unset | None = ...,
        logit_bias: Mapping[int, float] | Unset | None = ...,
        suppress_tokens: Iterable[int] | Unset | None = ...,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        **turned_off: None,
    ) -> Request:
        """Start one request, with the options of `generate`, and return at once."""
        options = max_new_tokens, temperature, ignore_eos, top_k, top_p, repetition_penalty, seed, stop, stop_token_ids
        others = logprobs, prompt_logprobs, min_p, presence_penalty, frequency_penalty, logit_bias, suppress_tokens
        with self._client.checking_call():
            if turned_off.pop("n", 1) != 1:
                raise TypeError("submit starts one request, so n can only be 1: use generate")
            requests = self._inputs.requests({"prompt": prompt}, *options, *others, 1, json_schema, regex, **turned_off)
        self._client.add(requests)
        return Request(requests[0], self._client)

    def chat(
        self,
        conversations: Iterable[Conversation],
        *,
        tools: Iterable[Any] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        template_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[Result]:
        """The assistant's next turn in each conversation, which is a list of messages as in OpenAI's API.

        A result's `text` is the answer alone, apart from its `reasoning` and its `tool_calls`.

        tools: as in OpenAI's API, or Python functions with type hints and docstrings.
        tool_choice: "auto", "none", "required", or {"name": ...} for one call of that tool.
        parallel_tool_calls: whether an answer may have more than one call.
        template_options: variables of the chat template, such as {"enable_thinking": False}.
        options: those of `generate`. A `json_schema` or `regex` holds for the text that follows the reasoning.
        """
        options |= {"tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": parallel_tool_calls}
        requests = self._start_chat(conversations, template_options=template_options, **options)
        try:
            return [request.result() for request in requests]
        finally:
            for request in requests:
                request.cancel()

    def submit_chat(self, messages: Conversation, **options: Any) -> Request:
        """Start the answer to one conversation, with the options of `chat`, and return at once."""
        with self._client.checking_call():
            if options.get("n", 1) != 1:
                raise TypeError("submit_chat starts one request, so n can only be 1: use chat")
            requests = self._chat.requests(self._inputs, {"messages": messages}, **options)
        return self._run(requests)[0]

    @cached_property
    def _chat(self) -> Chat:
        if not (chat := find_chat(self._inputs.need_codec("a conversation"), self._inputs.context)):
            raise ValueError("the model's tokenizer has no chat template, so it cannot take messages")
        return chat

    def _start_chat(self, conversations: Iterable[Conversation], **options: Any) -> list[Request]:
        """What `chat` waits for."""
        with self._client.checking_call():
            given = listed("conversations", conversations, "lists of messages")
            if any(isinstance(each, Mapping) for each in given):
                raise TypeError("conversations must be a list of lists of messages, even if there is only one")
            named = {"messages" if len(given) == 1 else f"conversations[{at}]": each for at, each in enumerate(given)}
            requests = self._chat.requests(self._inputs, named, **options)
        return self._run(requests)

    def _start(self, prompts: Iterable[Prompt], **options: Any) -> list[Request]:
        """What `generate` would wait for."""
        with self._client.checking_call():
            given = listed("prompts", prompts, "strings or of token-id lists")
            requests = self._inputs.requests({f"prompts[{at}]": each for at, each in enumerate(given)}, **options)
        return self._run(requests)

    def _run(self, requests: list[RequestState]) -> list[Request]:
        self._client.add(requests)
        return [Request(request, self._client) for request in requests]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No step runs inside, so the model's weights may be written in place while there are requests.

        Those requests keep their tokens, and go on as if the new weights had read them all.
        """
        with self._client.paused(), inside_pause(self._client):
            yield

    def close(self) -> None:
        """Cancel every request and free the cache. Dropping the engine frees it too, once its requests have ended."""
        self._client.close()
        self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
