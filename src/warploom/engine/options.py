"""Checks on what a caller asks of the engine. Each error names the argument."""

import math
import secrets
from array import array
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from warploom.engine.messages import SamplingParams
from warploom.runtime.checks import whole

SEEDS = 2**64
_HUGE = 1e30  # as good as any larger factor, and still finite in fp32
Named = tuple[str, Any]  # an option's value, and what an error should call it


class Options(NamedTuple):
    """Of `Engine.generate`, as its caller gave them. One that was left out is `...`."""

    max_new_tokens: Any = ...
    temperature: Any = ...
    ignore_eos: Any = False
    top_k: Any = ...
    top_p: Any = ...
    repetition_penalty: Any = ...
    stop: Any = ...
    stop_token_ids: Any = None
    turned_off: Mapping[str, Any] = {}


def _number(name: str, value: Any, allows: Callable[[Any], bool], allowed: str) -> float:
    """None turns it off, as 1 does."""
    if value is None:
        return 1.0
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not allows(value):
        raise ValueError(f"{name} is {value}, but must be {allowed}")
    return float(value) if value < _HUGE else _HUGE  # a whole number may be too large for a float


def listed(name: str, value: Any, of: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | bytes | bytearray | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of {of}, not {type(value).__name__}")
    return list(value)


def token_ids(name: str, values: list[Any], vocabulary: int) -> "array[int]":
    if set(map(type, values)) != {int} or min(values) < 0 or max(values) >= vocabulary:
        values = [whole(f"the token id {name}[{at}]", value, 0, vocabulary) for at, value in enumerate(values)]
    return array("i", values)


def sampling_params(temperature: Named, top_k: Named, top_p: Named, penalty: Named, vocabulary: int) -> SamplingParams:
    heat = _number(*temperature, lambda value: 0 <= value < math.inf, "finite and not negative")
    mass = _number(*top_p, lambda value: 0 < value <= 1, "above 0 and at most 1")
    factor = _number(*penalty, lambda value: 0 < value < math.inf, "finite and above 0")
    kept = 0 if top_k[1] is None else min(whole(*top_k, 1), vocabulary)
    # A top-k of 1 is greedy, since sampling would keep every logit that ties for the best.
    return SamplingParams(0.0 if kept == 1 else heat, mass, kept, 0.0 if factor == 1 else max(factor, 1 / _HUGE))


class Drawn(int):
    """A seed that the caller left to chance."""


def seeds(seed: Any, count: int) -> list[int]:
    if seed is None or isinstance(seed, Real | str):
        given = [("seed", seed)] * count
    else:
        given = [(f"seed[{index}]", each) for index, each in enumerate(listed("seed", seed, "whole numbers"))]
    if len(given) != count:
        raise ValueError(f"seed lists {len(given)} seeds, but there must be one for each of {count} prompts")
    return [Drawn(secrets.randbelow(SEEDS)) if each is None else whole(name, each, 0, SEEDS) for name, each in given]


def stop_strings(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else (stop,) if isinstance(stop, str) else tuple(listed("stop", stop, "strings"))
    for each in stops:
        if not isinstance(each, str):
            raise TypeError(f"stop must hold strings, not {type(each).__name__}; token ids go in stop_token_ids")
        if not each:
            raise ValueError("stop holds an empty string, which would stop every request at once")
    return stops
