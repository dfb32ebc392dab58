"""Finding a configuration's family, and refusing the fields that it would pass over."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import transformers

from warploom.models.spec import ModelSpec, unsupported

Describe = Callable[[Any], ModelSpec]

# Fields that matter only to training, or to what is done with the logits.
_HARMLESS = {"initializer_range", "attention_dropout", "pretraining_tp", "router_aux_loss_coef", "router_jitter_noise"}
_HARMLESS |= {"use_cache", "output_router_logits", "pad_token_id", "bos_token_id", "eos_token_id"}
_HARMLESS |= {"resid_pdrop", "embd_pdrop"}
# Fields that Transformers' masks and caches obey in any model, each with the value at which it does nothing.
_UNDECLARED = {"is_causal": True, "attention_chunk_size": None, "per_layer_config": None}


class Family(NamedTuple):
    architecture: str
    fields: set[str] | None  # None for a multimodal model, whose own concern only its other inputs
    describe: Describe


FAMILIES: dict[str, Family] = {}


def family(model_type: str, architecture: str, fields: set[str]) -> Callable[[Describe], Describe]:
    """architecture: Transformers' class. fields: those of the configuration that the function takes into account."""

    def register(function: Describe) -> Describe:
        FAMILIES[model_type] = Family(architecture, fields, function)
        return function

    return register


def multimodal(model_type: str, architecture: str) -> None:
    """A model of which the engine runs the part that its `text_config` describes."""

    def text_model(config: Any) -> ModelSpec:
        spec = describe(config.text_config)
        return replace(spec, tied=spec.tied or bool(getattr(config, "tie_word_embeddings", False)))

    FAMILIES[model_type] = Family(architecture, None, text_model)


def architectures() -> list[str]:
    return [each.architecture for each in FAMILIES.values()]


def _check_fields(config: Any, known: set[str]) -> None:
    """A field that the family does not know must have its default. Keys that Transformers ignores are ignored."""
    given, defaults = config.to_dict(), _UNDECLARED | transformers.AutoConfig.for_model(config.model_type).to_dict()
    for name in sorted(defaults.keys() - known - _HARMLESS - transformers.PreTrainedConfig().to_dict().keys()):
        if (given.get(name, defaults[name]) or None) != (defaults[name] or None):
            raise unsupported(f"{name}={given[name]!r:.40}")


def describe(config: Any) -> ModelSpec:
    if not (found := FAMILIES.get(config.model_type)):
        raise unsupported(f"model_type {config.model_type!r}", FAMILIES)
    if found.fields is not None:
        _check_fields(config, found.fields)
    try:
        return found.describe(config)
    except (TypeError, LookupError, ArithmeticError) as error:
        raise ValueError(f"cannot build {config.name_or_path or 'the model'} from its config.json: {error}") from error
