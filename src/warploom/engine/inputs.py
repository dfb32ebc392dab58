"""From a call's prompts and options to requests that the core can run. Each error names the argument."""

import hashlib
import math
import secrets
from array import array
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

from warploom.engine.generation_config import Defaults
from warploom.engine.grammar import GrammarCompiler, constraint
from warploom.engine.messages import Add, Drawn, SamplingParams
from warploom.engine.request import RequestState
from warploom.engine.text import Codec
from warploom.ops.sample.choice import MOST_TOP
from warploom.runtime.checks import check_flag, whole

SEEDS = 2**64
_HUGE = 1e30  # as good as any larger factor, and still finite in fp32
_HUGE_OFFSET = 1e20  # likewise, even times a count
_UNNUMBERED = -1, -1  # until a client takes the request


def _number(name: str, value: Any, allows: Callable[[Any], bool], allowed: str, off: float = 1.0) -> float:
    """None turns it off."""
    if value is None:
        return off
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not allows(value):
        raise ValueError(f"{name} is {value}, but must be {allowed}")
    if value < -_HUGE:  # a whole number may be too large for a float
        return -_HUGE
    return float(value) if value < _HUGE else _HUGE


def _offset(name: str, value: Any) -> float:
    offset = _number(name, value, lambda value: -math.inf < value < math.inf, "finite", off=0.0)
    return max(-_HUGE_OFFSET, min(offset, _HUGE_OFFSET))


def _top(name: str, value: Any) -> int | None:
    return None if value is None else whole(name, value, 0, MOST_TOP + 1)


def listed(name: str, value: Any, of: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | bytes | bytearray | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of {of}, not {type(value).__name__}")
    return list(value)


def _token_ids(name: str, values: list[Any], vocabulary: int) -> "array[int]":
    if set(map(type, values)) != {int} or min(values) < 0 or max(values) >= vocabulary:
        values = [whole(f"the token id {name}[{at}]", value, 0, vocabulary) for at, value in enumerate(values)]
    return array("i", values)


def _seeds(seed: Any, count: int) -> list[int]:
    if seed is None or isinstance(seed, Real | str):
        given = [("seed", seed)] * count
    else:
        given = [(f"seed[{index}]", each) for index, each in enumerate(listed("seed", seed, "whole numbers"))]
    if len(given) != count:
        raise ValueError(f"seed lists {len(given)} seeds, but there must be one for each of {count} prompts")
    return [Drawn(secrets.randbelow(SEEDS)) if each is None else whole(name, each, 0, SEEDS) for name, each in given]


def _sample_seed(seed: int, sample: int) -> int:
    """The first sample keeps its prompt's seed. Counting up from it would repeat the samples of the next seed."""
    digest = hashlib.sha256(f"{seed}, {sample}".encode()).digest()
    return type(seed)(int.from_bytes(digest) % SEEDS) if sample else seed


def _stop_strings(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else (stop,) if isinstance(stop, str) else tuple(listed("stop", stop, "strings"))
    for each in stops:
        if not isinstance(each, str):
            raise TypeError(f"stop must hold strings, not {type(each).__name__}; token ids go in stop_token_ids")
        if not each:
            raise ValueError("stop holds an empty string, which would stop every request at once")
    return stops


class InputProcessor:
    def __init__(
        self,
        config: Any,
        generation: Any,
        codec: Codec | str,
        context: int,
        cache_tokens: int,
        max_context: int | None = None,
    ) -> None:
        """generation: the model's generation_config. codec: or why there is none."""
        text = config.get_text_config()  # a multimodal model's own eos_token_id comes first
        self.defaults, self.vocabulary, self.context = Defaults(generation), text.vocab_size, context
        self.codec, self.why_no_codec = codec if isinstance(codec, Codec) else None, codec
        self.limits = {
            "max_context is" if max_context else "the model's context is": context,
            "kv_cache_bytes holds": cache_tokens,
        }
        eos = getattr(config, "eos_token_id", text.eos_token_id)
        name, eos = "the model's eos_token_id", self.defaults.keys.get("eos_token_id", eos)
        eos = eos.tolist() if hasattr(eos, "tolist") else eos
        eos = [eos] if isinstance(eos, int) else [] if eos is None else listed(name, eos, "token ids")
        self.eos = frozenset(whole(name, token, -1) for token in eos)
        backend, ends = (self.codec.backend, self.codec.end_tokens) if self.codec else (codec, frozenset())
        self.grammars = GrammarCompiler(backend, self.vocabulary, self.eos | ends)

    def requests(
        self,
        prompts: Mapping[str, Any],
        max_new_tokens: Any = ...,
        temperature: Any = ...,
        ignore_eos: Any = False,
        top_k: Any = ...,
        top_p: Any = ...,
        repetition_penalty: Any = ...,
        seed: Any = None,
        stop: Any = ...,
        stop_token_ids: Any = None,
        logprobs: Any = None,
        prompt_logprobs: Any = None,
        min_p: Any = ...,
        presence_penalty: Any = ...,
        frequency_penalty: Any = ...,
        logit_bias: Any = ...,
        suppress_tokens: Any = ...,
        n: Any = 1,
        json_schema: Any = None,
        regex: Any = None,
        **turned_off: Any,
    ) -> list[RequestState]:
        """n for each prompt. prompts: by what an error should call them. The options are those of `Engine.generate`."""
        samples, choose = range(1 if n is None else whole("n", n, 1)), self.defaults.choose
        sampling = self._sampling(temperature, top_k, top_p, repetition_penalty, min_p)._replace(
            presence_penalty=_offset(*choose("presence_penalty", presence_penalty)),
            frequency_penalty=_offset(*choose("frequency_penalty", frequency_penalty)),
            logit_bias=self._bias(logit_bias, suppress_tokens),
            logprobs=_top("logprobs", logprobs),
            prompt_logprobs=_top("prompt_logprobs", prompt_logprobs),
        )
        self.defaults.check_lacking(turned_off, samples=bool(sampling.temperature))
        stop_tokens, stops = self._stops(stop, stop_token_ids, ignore_eos)
        shape = constraint(json_schema, regex)
        grammar = self.grammars.compile(shape.name, shape) if shape else None
        requests = []
        for (name, prompt), own_seed in zip(prompts.items(), _seeds(seed, len(prompts)), strict=True):
            tokens = self._tokens(name, prompt)
            most = self.defaults.new_tokens(max_new_tokens, name, len(tokens), self.limits)
            checked = _token_ids(name, tokens, self.vocabulary)
            add = Add(_UNNUMBERED, checked, most, sampling, own_seed, stop_tokens, name, grammar)
            requests += [
                RequestState(add._replace(seed=_sample_seed(own_seed, at)), self.codec, stops) for at in samples
            ]
        return requests

    def _sampling(self, temperature: Any, top_k: Any, top_p: Any, penalty: Any, min_p: Any) -> SamplingParams:
        choose, do_sample = self.defaults.choose, self.defaults.keys["do_sample"]
        name, heat = choose("temperature", temperature)
        if heat is None or (temperature is ... and not do_sample):
            heat = float(do_sample)
        heat = _number(name, heat, lambda value: 0 <= value < math.inf, "finite and not negative")
        mass = _number(*choose("top_p", top_p), lambda value: 0 < value <= 1, "above 0 and at most 1")
        name, factor = choose("repetition_penalty", penalty)
        factor = _number(name, factor, lambda value: 0 < value < math.inf, "finite and above 0")
        name, kept = choose("top_k", top_k)
        kept = 0 if kept is None else min(whole(name, kept, 1), self.vocabulary)
        least = _number(*choose("min_p", min_p), lambda value: 0 <= value <= 1, "from 0 to 1", off=0.0)
        heat = 0.0 if kept == 1 else heat  # since sampling would keep every logit that ties for the best
        return SamplingParams(heat, mass, kept, 0.0 if factor == 1 else max(factor, 1 / _HUGE), least if heat else 0.0)

    def _bias(self, logit_bias: Any, suppress_tokens: Any) -> tuple[tuple[int, float], ...]:
        name, given = self.defaults.choose("logit_bias", logit_bias)
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{name} must map token ids to numbers, not be {type(given).__name__}")
        bias = {}
        for key, value in (given or {}).items():
            token = whole(f"a token id in {name}", key, 0, self.vocabulary)
            forbids = isinstance(value, Real) and value == -math.inf
            bias[token] = -math.inf if forbids else _offset(f"{name}[{token}]", value)
        name, given = self.defaults.choose("suppress_tokens", suppress_tokens)
        suppressed = _token_ids(name, [] if given is None else listed(name, given, "token ids"), self.vocabulary)
        bias |= dict.fromkeys(suppressed, -math.inf)
        if list(bias.values()).count(-math.inf) == self.vocabulary:
            raise ValueError(f"logit_bias and {name} forbid every token")
        return tuple(sorted((token, value) for token, value in bias.items() if value))

    def need_codec(self, name: str) -> Codec:
        if self.codec is None:
            raise ValueError(f"{name} is text, which needs a tokenizer, but {self.why_no_codec}: pass tokenizer=")
        return self.codec

    def _tokens(self, name: str, prompt: Any) -> list[Any]:
        if isinstance(prompt, str):
            prompt = self.need_codec(name).encode(name, prompt, self.context) if prompt else []
        if not (tokens := listed(name, prompt, "token ids, or a string")):
            raise ValueError(f"{name} is empty")
        return tokens

    def _stops(self, stop: Any, stop_token_ids: Any, ignore_eos: Any) -> tuple[frozenset[int], tuple[str, ...]]:
        check_flag("ignore_eos", ignore_eos)
        given = [] if stop_token_ids is None else listed("stop_token_ids", stop_token_ids, "token ids")
        tokens = frozenset(_token_ids("stop_token_ids", given, self.vocabulary))
        name, stop = self.defaults.choose("stop", stop)
        if strings := _stop_strings(stop):
            tokens |= self.need_codec(name).special_stops(strings, self.context)
        if not ignore_eos:
            tokens |= self.eos | (self.codec.end_tokens if self.codec else frozenset())
        return tokens, strings
