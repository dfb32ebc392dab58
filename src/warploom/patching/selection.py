"""Switches a Transformers model to warploom's attention and experts. Its config has the choice, and may be shared."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from warploom.attributes import temporarily
from warploom.compiler.fusion.outcome import fallback_reason
from warploom.integrations.transformers import IN_PLACE_OF, NAME, experts
from warploom.ops.attention.scoring import head_fallback_reason
from warploom.patching.quantized import is_experts

_ATTENTION, _EXPERTS = "_attn_implementation_internal", experts.CHOICE


class _ConfigCopy(NamedTuple):
    original: Any
    twin: Any
    fields: dict[str, Any]  # the twin's, before anything was set on it
    seen: dict[str, Any]  # the original's, when the twin last followed it


def _changes(config: Any, before: dict[str, Any]) -> dict[str, Any]:
    """Only numbers and strings are compared by value, since a field may be an array."""
    return {
        name: item
        for name, item in vars(config).items()
        if item is not (old := before.get(name, before)) and not (isinstance(item, int | float | str) and item == old)
    }


def _stock(config: Any) -> str:
    """A model that is built from an optimised one's config starts out with our name."""
    return str(config._attn_implementation).removeprefix(f"{NAME}+")


def _head_reason(config: Any) -> str | None:
    width, heads = getattr(config, "hidden_size", None), getattr(config, "num_attention_heads", None)
    size = getattr(config, "head_dim", None) or (isinstance(width, int) and isinstance(heads, int) and width // heads)
    return head_fallback_reason(size, size) if size and isinstance(size, int) else None


def _fallback_reason(model: Any) -> str | None:
    config, weight = model.config, next((item for item in model.parameters() if item.dim() > 1), None)
    # Those that take FlashAttention do not count on a particular implementation.
    if weight is None or not (model._supports_flash_attn and model._can_set_attn_implementation()):
        return "its attention cannot be exchanged"
    if _stock(config) not in IN_PLACE_OF:
        return f"it uses {config._attn_implementation}"
    # Eager is chosen over sdpa for its attention weights, unless it is for the softcap that sdpa lacks.
    if _stock(config) == "eager" and model._supports_sdpa and not getattr(config, "attn_logit_softcapping", None):
        return 'it was given "eager", which returns attention weights; load it with "sdpa" to get warploom\'s'
    if config.output_attentions:
        return "its config asks for output_attentions"
    # Each call that the kernel cannot take goes to the stock function, so one layer that it can is enough.
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    reasons = list(map(_head_reason, layers))
    return fallback_reason("attention", weight) or (reasons[0] if all(reasons) else None)


class Selection:
    """The model's modules hold shallow copies of their configs until `undo`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.copies: list[_ConfigCopy] = []
        self.switched: list[tuple[Any, str, str]] = []  # a copy, one of its fields, and that field's stock value
        self.experts: list[nn.Module] = []
        self.notes: list[str] = []
        owners: dict[int, list[Any]] = {}
        for module in model.modules():
            if isinstance(module, PreTrainedModel) and type(module).__module__.startswith("transformers."):
                owners.setdefault(id(module.config), []).append(module)
        for first, *others in owners.values():
            if first.config._attn_implementation == NAME:
                self._switch(first.config, _ATTENTION, NAME, "sdpa" if first._supports_sdpa else "eager")
            elif not (reason := next(filter(None, map(_fallback_reason, (first, *others))), None)):
                self._switch(first.config, _ATTENTION, IN_PLACE_OF[stock := _stock(first.config)], stock)
            elif any("attention" in type(module).__name__.lower() for module in first.modules()):
                self.notes.append(f"{type(first).__name__} keeps its attn_implementation: {reason}.")
            if self._takes_experts(first):
                before = vars(first.config).get(_EXPERTS) or "eager"
                stock = "eager" if before == NAME else before.removeprefix(f"{NAME}+")
                self._switch(first.config, _EXPERTS, NAME if before == NAME else experts.IN_PLACE_OF[stock], stock)
        for first, *_ in owners.values() if self.switched else ():  # an outer config must point at its parts' copies
            self._copy_of(first.config)
        self._exchange({id(each.original): each.twin for each in self.copies})

    def _switch(self, config: Any, field: str, ours: str, stock: str) -> None:
        twin = self._copy_of(config)
        vars(twin)[field] = ours
        self.switched.append((twin, field, stock))

    def _takes_experts(self, model: Any) -> bool:
        found = [module for module in model.modules() if is_experts(module) and module.config is model.config]
        if not found:
            return False
        current = vars(model.config).get(_EXPERTS)
        known = None, NAME, *experts.IN_PLACE_OF, *experts.IN_PLACE_OF.values()
        reason = None if current in known else f"it uses {current}"
        if reason := reason or next(filter(None, map(experts.module_fallback_reason, found)), None):
            self.notes.append(f"{type(model).__name__} keeps its experts_implementation: {reason}.")
        else:
            self.experts += found
        return not reason

    def _copy_of(self, config: Any) -> Any:
        for each in self.copies:
            if each.original is config:
                return each.twin
        twin = copy.copy(config)
        for name in config.sub_configs:
            if isinstance(part := vars(config).get(name), PreTrainedConfig):
                vars(twin)[name] = self._copy_of(part)
        self.copies.append(_ConfigCopy(config, twin, dict(vars(twin)), dict(vars(config))))
        return twin

    def _exchange(self, replacements: dict[int, Any]) -> None:
        for fields in map(vars, self.model.modules()):
            fields.update({name: replacements[id(item)] for name, item in fields.items() if id(item) in replacements})

    def guard(self) -> list[str]:
        """A trace cannot `follow`. Reading the originals makes Dynamo guard them, so `wl.graphed` sees a change."""
        fields = [item for each in self.copies for item in vars(each.original).values()]
        return [f"{item}" for item in fields if item is None or isinstance(item, (int, float, str))]

    def follow(self) -> None:
        """Take over what has been set on the originals, which the caller or an outer model may still hold."""
        for original, twin, fields, seen in self.copies:
            if changed := _changes(original, seen):
                for record in vars(twin), fields, seen:
                    record.update(changed)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for twin, field, stock in self.switched:
                if str(getattr(twin, field)).startswith(NAME):
                    stack.enter_context(temporarily(twin, field, stock))
            yield

    def undo(self) -> None:
        """What was set on `model.config` meanwhile goes to the original, as it would have."""
        for original, twin, fields, _ in self.copies:
            changed = _changes(twin, fields)
            for field in _ATTENTION, _EXPERTS:
                if str(changed.get(field)).startswith(f"{NAME}+"):
                    del changed[field]
            vars(original).update(changed)
        self._exchange({id(each.twin): each.original for each in self.copies})
        self.copies, self.switched = [], []
