"""What `wl.optimize` did to a model, layer by layer."""

import re
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from warploom.compiler.fusion.outcome import Outcome, convolution_fallback_reason, fallback_reason
from warploom.patching.quantized import is_experts, is_imported, own_forward, packed_weights, scheme_of
from warploom.torch_private.subclasses import inner_tensors

_UNMET = "no graph has used it: the calls so far skipped it, or torch.compile could not trace it"
_KINDS = {"linear": "linear layers", "conv2d": "convolutions"}


class _Row(NamedTuple):
    operator: str | None
    fusions: tuple[str, ...] = ()
    reason: str | None = None


def _is_linear(module: nn.Module) -> bool:
    transposed = type(module).__name__ == "Conv1D" and hasattr(module, "nf")  # GPT-2's; this only predicts the report
    return isinstance(module, nn.Linear | nn.MultiheadAttention) or transposed


def _forecast(module: nn.Module, experts: Collection[nn.Module]) -> _Row | None:
    """What should become of a module, from its own parameters alone. experts: those that have been switched."""
    if packed_weights(module) or module in experts:
        return _Row("moe" if is_experts(module) else "linear")
    if (is_imported(module) or _is_linear(module)) and (reason := own_forward(module)):
        return _Row("moe" if hasattr(module, "num_experts") else "linear", reason=reason)
    matrices = [item for item in module.parameters(recurse=False) if nn.parameter.is_lazy(item) or item.dim() > 1]
    if not matrices:
        return None
    if _is_linear(module):
        if len(inner_tensors(matrices[0])) > 1:  # values and scales, as torchao's are
            return _Row("linear", reason=f"its weight is a {type(matrices[0]).__name__}, with operators of its own")
        return _Row("linear", reason=fallback_reason("linear", matrices[0]))
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
        return _Row("conv2d", reason=convolution_fallback_reason(matrices[0], module.groups, module.transposed))
    return _Row(None, reason=f"warploom has no operator for {type(module).__name__}")


def _unfused(norm: nn.BatchNorm2d) -> _Row:
    if norm.training or norm.running_mean is None:
        return _Row("batch_norm", reason="it takes its statistics from the batch, as in training")
    return _Row("batch_norm", reason="Inductor runs it: no convolution on warploom can take it in")


class Report:
    """Which layers run on warploom and which do not. It is a forecast at first, and fills in as graphs compile."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # Dynamo's caches hold the report, and must not keep the weights alive
        self._title = type(model).__name__
        self._notes: list[str] = []
        self._start((), {})
        if any(parameter.device.type == "cpu" for parameter in model.parameters()):
            self._note("On a CPU the operators run their PyTorch reference, which is no faster.")

    def _start(self, experts: Collection[nn.Module], unquantized: Mapping[str, str]) -> None:
        """From the model as it now is, with nothing compiled."""
        model = self._model()
        assert model is not None
        modules = dict(model.named_modules())
        self._rows = {name: _forecast(module, experts) for name, module in modules.items()}
        self._scheme, self._unquantized = scheme_of(model), unquantized
        self._quantized = {
            name or self._title: scheme_of(each) for name, each in modules.items() if packed_weights(each)
        }
        self._met: set[str] = set()
        self._graphs = 0
        self._attention: Counter[str | None] = Counter()  # by reason, the most calls in any one graph

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def _record(self, inputs: Sequence[Any], outcomes: Sequence[Outcome]) -> None:
        """Take in a call of a graph. Layers are known by their weights, since wrappers and graph breaks hide names."""
        self._attention |= Counter(item.reason for item in outcomes if item.operator == "attention")
        model = self._model()
        owners: dict[int, list[str]] = {}
        for name, module in () if model is None else model.named_modules():
            if not isinstance(module, nn.Embedding):  # which may share its weight with the output layer
                for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                    for held in {id(tensor), *map(id, inner_tensors(tensor))}:  # Dynamo may pass a graph either
                        owners.setdefault(held, []).append(name)
        for operator, source, fusions, reason in outcomes:
            for name in [] if source is None else owners.get(id(inputs[source]), []):
                earlier = self._rows.get(name) if name in self._met else None
                if earlier and not earlier.reason and not reason:
                    self._rows[name] = _Row(operator, tuple(dict.fromkeys(earlier.fusions + fusions)))
                else:
                    self._rows[name] = _Row(operator, fusions, reason)
                self._met.add(name)

    def _current(self) -> Iterable[tuple[str, _Row]]:
        model = self._model()
        modules = dict(model.named_modules()) if model is not None and self._graphs else {}
        for name, row in self._rows.items():
            if row is None and isinstance(norm := modules.get(name), nn.BatchNorm2d):
                yield name or self._title, _unfused(norm)
            elif row is not None:
                unmet = self._graphs and name not in self._met and not row.reason
                yield name or self._title, row._replace(reason=_UNMET) if unmet else row

    def as_dict(self) -> dict[str, Any]:
        """The report as plain data. While `graphs` is 0, it is a forecast and lists no fusions.

        Its keys are model, graphs, replaced (name, operator, fusions), left (name, operator, reason), attention (calls,
        and PyTorch's reason if it runs them), quantize, quantized, unquantized (name, reason) and notes.
        """
        rows = list(self._current())
        return {
            "model": self._title,
            "graphs": self._graphs,
            "replaced": [
                {"name": name, "operator": row.operator, "fusions": list(row.fusions)}
                for name, row in rows
                if not row.reason
            ],
            "left": [
                {"name": name, "operator": row.operator, "reason": row.reason} for name, row in rows if row.reason
            ],
            "attention": [{"calls": calls, "reason": reason} for reason, calls in self._attention.items()],
            "quantize": self._scheme,
            "quantized": list(self._quantized),
            "unquantized": [{"name": name, "reason": reason} for name, reason in self._unquantized.items()],
            "notes": list(self._notes),
        }

    def __repr__(self) -> str:
        rows = list(self._current())
        kinds = {kind: [row for _, row in rows if row.operator == operator] for operator, kind in _KINDS.items()}
        counts = [f"{sum(not r.reason for r in each)} of {len(each)} {kind}" for kind, each in kinds.items() if each]
        verb = "run" if self._graphs else "will run"
        lines = [f"{self._title}: {' and '.join(counts) or '0 of 0 linear layers'} {verb} on warploom"]
        replaced = [(name, ", ".join([str(row.operator), *row.fusions])) for name, row in rows if not row.reason]
        lines += _table("Replaced", "Operator and fusions", replaced)
        lines += _table("Left", "Why", [(name, row.reason) for name, row in rows if row.reason])
        notes = [] if self._graphs else ["Fusions and attention are listed once the first call has compiled."]
        lines += _table("Not quantised", "Why", list(self._unquantized.items()))
        total, schemes = len(self._quantized) + len(self._unquantized), Counter(self._quantized.values())
        notes += [f"{count} of {total} layers are quantised to {scheme}." for scheme, count in schemes.items()]
        for reason, calls in self._attention.items():
            fate = f"left to PyTorch: {reason}" if reason else "on warploom"
            notes.append(f"{calls} attention call{'s' * (calls != 1)} {fate}.")
        notes += self._notes
        return "\n".join(lines + ["", *notes] * bool(notes))


def _table(left: str, right: str, rows: list[tuple[str, str]]) -> list[str]:
    """Rows that differ only in a layer's number become one."""
    if not rows:
        return []
    keys = [(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text) for name, text in rows]
    counts = Counter(keys)
    merged = {key: key[0] if counts[key] > 1 else name for key, (name, _) in zip(keys, rows, strict=True)}
    cells = [(left, "Count", right), *((name, str(counts[key]), key[1]) for key, name in merged.items())]
    width = max(len(name) for name, _, _ in cells)
    return ["", *(f"{name:<{width}}  {count:>5}  {text}" for name, count, text in cells)]
