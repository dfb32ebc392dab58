"""Switches one Transformers model to warploom's attention. The choice lives on the config, which may be shared."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from warploom.integrations.accuracy import temporarily
from warploom.integrations.fusion.outcome import obstacle
from warploom.integrations.transformers import _IN_PLACE_OF, _NAME
from warploom.ops.attention.scoring import head_obstacle

_CHOICE = "_attn_implementation_internal"


class _Loan(NamedTuple):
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
    return str(config._attn_implementation).removeprefix(f"{_NAME}+")


def _obstacle(model: Any) -> str | None:
    config, weight = model.config, next((item for item in model.parameters() if item.dim() > 1), None)
    # Those that take FlashAttention do not count on a particular implementation.
    if weight is None or not (model._supports_flash_attn and model._can_set_attn_implementation()):
        return "its attention cannot be exchanged"
    if _stock(config) not in _IN_PLACE_OF:
        return f"it uses {config._attn_implementation}"
    # Eager is chosen over sdpa for its attention weights, unless it is for the softcap that sdpa lacks.
    if _stock(config) == "eager" and model._supports_sdpa and not getattr(config, "attn_logit_softcapping", None):
        return 'it was given "eager", which returns attention weights; load it with "sdpa" to get warploom\'s'
    if config.output_attentions:
        return "its config asks for output_attentions"
    width, heads = getattr(config, "hidden_size", None), getattr(config, "num_attention_heads", None)
    size = getattr(config, "head_dim", None) or (isinstance(width, int) and isinstance(heads, int) and width // heads)
    return obstacle("attention", weight) or (head_obstacle(size) if size and isinstance(size, int) else None)


class Selection:
    """The model's modules hold shallow copies of their configs until `undo`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.loans: list[_Loan] = []
        self.stock: list[tuple[Any, str]] = []
        self.notes: list[str] = []
        owners: dict[int, list[Any]] = {}
        for module in model.modules():
            if isinstance(module, PreTrainedModel) and type(module).__module__.startswith("transformers."):
                owners.setdefault(id(module.config), []).append(module)
        chosen = []
        for first, *others in owners.values():
            if first.config._attn_implementation == _NAME:
                chosen.append((first.config, _NAME, "sdpa" if first._supports_sdpa else "eager"))
            elif reason := next(filter(None, map(_obstacle, (first, *others))), None):
                self.notes.append(f"{type(first).__name__} keeps its attn_implementation: {reason}.")
            else:
                chosen.append((first.config, _IN_PLACE_OF[stock := _stock(first.config)], stock))
        if chosen:
            twins = {key: self._twin(first.config) for key, (first, *_) in owners.items()}
            for config, ours, stock in chosen:
                vars(twins[id(config)])[_CHOICE] = ours
                self.stock.append((twins[id(config)], stock))
            self._exchange({id(loan.original): loan.twin for loan in self.loans})

    def _twin(self, config: Any) -> Any:
        for loan in self.loans:
            if loan.original is config:
                return loan.twin
        twin = copy.copy(config)
        parts = {
            name: part for name in config.sub_configs if isinstance(part := vars(config).get(name), PreTrainedConfig)
        }
        vars(twin).update({name: self._twin(part) for name, part in parts.items()})
        self.loans.append(_Loan(config, twin, dict(vars(twin)), dict(vars(config))))
        return twin

    def _exchange(self, replacements: dict[int, Any]) -> None:
        for fields in map(vars, self.model.modules()):
            fields.update({name: replacements[id(item)] for name, item in fields.items() if id(item) in replacements})

    def follow(self) -> None:
        """Take over what has been set on the originals, which the caller or an outer model may still hold."""
        for original, twin, fields, seen in self.loans:
            if changed := _changes(original, seen):
                for record in vars(twin), fields, seen:
                    record.update(changed)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for twin, stock in self.stock:
                if str(twin._attn_implementation).startswith(_NAME):
                    stack.enter_context(temporarily(twin, _CHOICE, stock))
            yield

    def undo(self) -> None:
        """What was set on `model.config` meanwhile goes to the original, as it would have."""
        for original, twin, fields, _ in self.loans:
            changed = _changes(twin, fields)
            if changed.get(_CHOICE) in _IN_PLACE_OF.values():
                del changed[_CHOICE]
            vars(original).update(changed)
        self._exchange({id(loan.twin): loan.original for loan in self.loans})
        self.loans, self.stock = [], []
