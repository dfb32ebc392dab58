"""What a checkpoint's generation_config says of the options that a caller leaves out."""

import json
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME
from transformers.utils.hub import cached_file

from warploom.runtime.checks import check_flag, whole

# Options that would change the tokens and that the engine lacks, each with the value at which it does nothing.
_LACKING_WHEN_SAMPLING = {"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_LACKING: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints", "max_time")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    **_LACKING_WHEN_SAMPLING,
}
NEW_TOKENS = 256
_OURS = ("presence_penalty", "frequency_penalty")  # which Transformers lacks, but checkpoints set for servers
_KEYS = {"stop": "stop_strings"}  # where ours has another name


def read_json(name: str, revision: str | None, *files: str) -> dict[str, Any]:
    """The first of these files that a name or folder has, or else no keys."""
    found = (cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False) for file in files)
    if not (path := next(map(Path, filter(None, found)), None)):
        return {}
    try:
        keys = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"the {path.name} of {name} is not valid JSON: {error}") from None
    if not isinstance(keys, dict):
        raise ValueError(f"the {path.name} of {name} must hold a JSON object, not {json.dumps(keys)[:20]}")
    return keys


def read(name: str, revision: str | None = None) -> Any:
    """Transformers would pass over a damaged file in silence. Without one, the keys are in config.json, as of old."""
    keys = read_json(name, revision, GENERATION_CONFIG_NAME, CONFIG_NAME)
    config = transformers.GenerationConfig()
    vars(config).update({key: keys[key] for key in (*vars(config), *_LACKING, *_OURS) if key in keys})
    return config


def _is_off(name: str, value: Any) -> bool:
    return value in (None, [], {}, _LACKING[name])


class Defaults:
    """Only keys that are set count, and never Transformers' own fallbacks, such as a top_k of 50."""

    def __init__(self, generation_config: Any) -> None:
        self.keys = {key: value for key, value in vars(generation_config).items() if value is not None}
        self.lacking = {key: value for key, value in self.keys.items() if key in _LACKING and not _is_off(key, value)}
        check_flag("generation_config's do_sample", self.keys.setdefault("do_sample", False))
        if self.keys.get("top_k") in (0, -1):  # how Transformers and vLLM turn it off
            del self.keys["top_k"]

    def choose(self, name: str, given: Any) -> tuple[str, Any]:
        """An option's name, for errors, and its value, which is None if it is off."""
        key = _KEYS.get(name, name)
        return (f"generation_config's {key}", self.keys.get(key)) if given is ... else (name, given)

    def new_tokens(self, given: Any, name: str, prompt: int, limits: Mapping[str, int]) -> int:
        """The most for a prompt of so many tokens. limits: on the whole length, by what an error should call them."""
        option, most = self.choose("max_new_tokens", given)
        if most is not None:
            most = whole(option, most, 1)
        elif given is ... and "max_length" in self.keys:
            option, longest = self.choose("max_length", ...)
            limits = {**limits, f"{option} is": whole(option, longest, 1)}
        elif given is ...:
            most = NEW_TOKENS
        limit, longest = min(limits.items(), key=itemgetter(1))
        if (room := longest - prompt) < 1:
            raise ValueError(f"{name} has {prompt} tokens, which leaves room for no more: {limit} {longest} tokens")
        if given is not ... and most and most > room:
            raise ValueError(f"{name} has {prompt} tokens and max_new_tokens is {most}, but {limit} {longest} tokens")
        return min(most or room, room)

    def check_lacking(self, given: Mapping[str, Any], *, samples: bool) -> None:
        """given: the call's other keyword arguments, which may only turn such options off."""
        for name, value in given.items():
            if name not in _LACKING:
                raise TypeError(f"got an unexpected keyword argument {name!r}")
            if not _is_off(name, value):
                raise ValueError(f"wl.Engine does not implement {name}, which can only be None")
        for name, value in self.lacking.items():
            if name not in given and (samples or name not in _LACKING_WHEN_SAMPLING):
                raise ValueError(
                    f"the model's generation_config sets {name} to {value!r:.40}, which wl.Engine does not implement: "
                    f"pass {name}=None to generate without it"
                )
