"""The module that `wl.calibrate` returns, its report, its casts and its state dict."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from warploom.calibration.arguments import Arguments
from warploom.calibration.layers import Conversion, Convolution
from warploom.calibration.network import HOME
from warploom.calibration.original import Original, same_but_for_rounding
from warploom.calibration.outline import Step, difference
from warploom.ops import gradients
from warploom.torch_private.pytree import tree_unflatten
from warploom.torch_private.tracing import refuse_tangents

_VERSION = 2  # of the state dict


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `wl.calibrate` did to each convolution."""

    _model: str
    _images: int
    _error: float
    _reasons: dict[str, str | None]  # by convolution, and None for an 8-bit one

    def as_dict(self) -> dict[str, Any]:
        """The report as plain data: model, images, error, quantized (names) and unquantized (name and reason).

        `error` is the RMS error of the output on the later half of the images, relative to the fp32 output's RMS.
        """
        return {
            "model": self._model,
            "images": self._images,
            "error": self._error,
            "quantized": [name for name, reason in self._reasons.items() if not reason],
            "unquantized": [{"name": name, "reason": reason} for name, reason in self._reasons.items() if reason],
        }

    def __repr__(self) -> str:
        reasons = list(self._reasons.values())
        lines = [
            f"{self._model}: {reasons.count(None)} of {len(reasons)} convolutions are 8-bit",
            f"Calibrated on {self._images} image{'s' * (self._images != 1)}. On the later half, the output differs "
            f"from fp32's by {self._error:.1%}.",
        ]
        for reason in dict.fromkeys(filter(None, reasons)):
            lines += [
                "",
                f"Not 8-bit: {reason}",
                *(f"  {name}" for name, why in self._reasons.items() if why == reason),
            ]
        return "\n".join(lines)


class Calibrated(nn.Module):
    """Called like the model that it was made from. `report` says which convolutions are 8-bit."""

    _like: Tensor  # empty, and so only tells the graph where `to` has taken the model

    def __init__(self, network: GraphModule, report: Report, original: Original) -> None:
        super().__init__()
        self._network, self.report, self._signature, self._original = network, report, original.signature, original
        self.register_buffer("_like", original.like, persistent=False)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self._signature.tensors(self._signature.leaves(Arguments(args, kwargs)))
        refuse_tangents(tensors)  # integers would drop these, and gradients, in silence
        wanting = gradients.wanting_gradients(tensors)
        results = self._network(self._like, *(tensor.detach() if wanting else tensor for tensor in tensors))
        if wanting:
            results = [gradients.guard(each, wanting) if isinstance(each, Tensor) else each for each in results]
        return tree_unflatten(list(results), self._signature.results)

    def __repr__(self) -> str:
        return repr(self.report)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast gives each tensor and each step the dtype that it has in the original model after the same cast."""
        dtype, other = (fn(self._like.new_empty(0, dtype=each)).dtype for each in (torch.float16, torch.float32))
        theirs = {name: t for name, t in self._network.state_dict(keep_vars=True).items() if not name.startswith(HOME)}
        idle = all(t.dtype is dtype for t in (self._like, *theirs.values()) if t.is_floating_point())
        if dtype is not other or idle or not recurse:
            return super()._apply(fn, recurse)
        traced = self._original.traced_in(dtype)
        wanted = traced.state_dict()
        names = {id(tensor): name for name, tensor in theirs.items() if name in wanted}
        constants = self._original.meaning.constants

        def cast(tensor: Tensor) -> Tensor:
            result, name = fn(tensor), names.get(id(tensor))
            if name is None:
                return result
            recast = name in constants and wanted[name].dtype is not tensor.dtype and not tensor.is_meta
            if recast and same_but_for_rounding(constants[name], tensor.cpu()):  # or a state dict has replaced it
                return wanted[name].to(result.device)  # the forward makes it, so no earlier cast has rounded it
            return result if result.dtype is wanted[name].dtype else tensor.to(result.device, wanted[name].dtype)

        super()._apply(cast)
        for name, body in traced.named_children():
            if isinstance(body, GraphModule):  # of a torch.autocast and the like
                self._network.add_module(name, body)
        self._network = GraphModule(self._network, traced.graph).train(self.training)
        return self

    def _ours(self) -> dict[str, Convolution | Conversion]:
        modules = self._network.named_modules()
        return {name: each for name, each in modules if isinstance(each, Convolution | Conversion)}

    def _shapes(self) -> dict[str, list[int]]:
        return {name: list(tensor.shape) for name, tensor in self._network.state_dict().items()}

    def get_extra_state(self) -> Tensor:
        """JSON, in a tensor so that safetensors can hold it."""
        state = {
            "version": _VERSION,
            "steps": self._original.meaning.cut,
            "shapes": self._shapes(),
            "settings": {name: module.settings() for name, module in self._ours().items()},
            "report": dataclasses.astuple(self.report),
        }
        return torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """PyTorch would load the tensors first and only then miss the record, or with strict=False never."""
        record, layers = f"{prefix}_extra_state", f"{prefix}_network.{HOME}."
        if record not in state_dict and any(key.startswith(layers) for key in state_dict):
            raise ValueError(f"the state dict lacks {record}, which says what network and scales its layers are for")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def set_extra_state(self, state: Tensor) -> None:
        """Another calibration may have kept other layers in 16 bits. This runs before any tensor is loaded."""
        saved = json.loads(state.cpu().numpy().tobytes())
        if (version := saved["version"]) != _VERSION:
            raise ValueError(f"the state dict has version {version}, and this warploom reads version {_VERSION}")
        if found := difference([Step(*step) for step in saved["steps"]], self._original.meaning.cut):
            raise ValueError(f"the state dict is of another network: {found}")
        theirs, ours = saved["shapes"], self._shapes()
        for name in theirs | ours:
            if theirs.get(name) != ours.get(name):
                there, here = (shapes.get(name, "absent") for shapes in (theirs, ours))
                raise ValueError(f"the state dict is of another network: {name} is {there} there and {here} here")
        for name, module in self._ours().items():
            module.configure(*saved["settings"][name])
        self.report = Report(*saved["report"])
