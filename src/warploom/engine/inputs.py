"""From a call's prompts and options to requests that the core can run. Each error names the argument."""

from collections.abc import Mapping
from typing import Any

from warploom.engine.generation_config import Defaults
from warploom.engine.messages import Add
from warploom.engine.options import Options, listed, seeds, stop_strings, token_ids
from warploom.engine.request import RequestState
from warploom.engine.text import Codec
from warploom.runtime.checks import check_flag

_UNNUMBERED = -1, -1  # until a client takes the request


class InputProcessor:
    def __init__(self, defaults: Defaults, codec: Codec | str, context: int, cache_tokens: int) -> None:
        """codec: or why there is none."""
        self.defaults, self.context, self.why_no_codec = defaults, context, codec
        self.codec = codec if isinstance(codec, Codec) else None
        self.limits = {"the model's context is": context, "kv_cache_bytes holds": cache_tokens}

    def requests(self, prompts: Mapping[str, Any], seed: Any, options: Options) -> list[RequestState]:
        """prompts: by what an error should call them."""
        sampling = self.defaults.sampling(options)
        stop_tokens, stops = self._stops(options)
        requests = []
        for (name, prompt), own_seed in zip(prompts.items(), seeds(seed, len(prompts)), strict=True):
            tokens = self._tokens(name, prompt)
            most = self.defaults.new_tokens(options.max_new_tokens, name, len(tokens), self.limits)
            checked = token_ids(name, tokens, self.defaults.vocabulary)
            add = Add(_UNNUMBERED, checked, most, sampling, own_seed, stop_tokens, name)
            requests.append(RequestState(add, self.codec, stops))
        return requests

    def _need_codec(self, name: str) -> Codec:
        if self.codec is None:
            raise ValueError(f"{name} is text, which needs a tokenizer, but {self.why_no_codec}: pass tokenizer=")
        return self.codec

    def _tokens(self, name: str, prompt: Any) -> list[Any]:
        if isinstance(prompt, str):
            prompt = self._need_codec(name).encode(name, prompt, self.context) if prompt else []
        if not (tokens := listed(name, prompt, "token ids, or a string")):
            raise ValueError(f"{name} is empty")
        return tokens

    def _stops(self, options: Options) -> tuple[frozenset[int], tuple[str, ...]]:
        check_flag("ignore_eos", options.ignore_eos)
        given = [] if options.stop_token_ids is None else listed("stop_token_ids", options.stop_token_ids, "token ids")
        tokens = frozenset(token_ids("stop_token_ids", given, self.defaults.vocabulary))
        name, stop = self.defaults.choose("stop", options.stop)
        if strings := stop_strings(stop):
            tokens |= self._need_codec(name).special_stops(strings, self.context)
        if not options.ignore_eos:
            tokens |= self.defaults.eos | (self.codec.end_tokens if self.codec else frozenset())
        return tokens, strings
