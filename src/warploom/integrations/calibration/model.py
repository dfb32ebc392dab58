"""The module that `wl.calibrate` returns, and its state dict."""

import dataclasses
import json
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._pytree import tree_unflatten

from warploom.integrations.calibration.arguments import Arguments, Signature
from warploom.integrations.calibration.layers import Conversion, Convolution
from warploom.integrations.calibration.report import Report
from warploom.ops import routing

_VERSION = 1  # of the state dict


class Calibrated(nn.Module):
    """Called like the model that it was made from. `report` says which convolutions are 8-bit."""

    _like: Tensor  # empty, and so only tells the graph where `to` has taken the model

    def __init__(self, network: GraphModule, signature: Signature, like: Tensor, report: Report) -> None:
        super().__init__()
        self._network, self.report, self._signature = network, report, signature
        self.register_buffer("_like", like, persistent=False)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self._signature.tensors(self._signature.leaves(Arguments(args, kwargs)))
        wanting = routing.wanting_gradients(tensors)  # integers would drop them in silence
        results = self._network(self._like, *(tensor.detach() if wanting else tensor for tensor in tensors))
        if wanting:
            results = [routing.guard(each, wanting) if isinstance(each, Tensor) else each for each in results]
        return tree_unflatten(list(results), self._signature.results)

    def __repr__(self) -> str:
        return repr(self.report)

    def _ours(self) -> dict[str, Convolution | Conversion]:
        modules = self._network.named_modules()
        return {name: each for name, each in modules if isinstance(each, Convolution | Conversion)}

    def _shapes(self) -> dict[str, list[int]]:
        return {name: list(tensor.shape) for name, tensor in self._network.state_dict().items()}

    def get_extra_state(self) -> Tensor:
        """JSON, in a tensor so that safetensors can hold it."""
        state = {
            "version": _VERSION,
            "shapes": self._shapes(),
            "settings": {name: module.settings() for name, module in self._ours().items()},
            "report": dataclasses.astuple(self.report),
        }
        return torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Another calibration may have kept other layers in 16 bits. This runs before any tensor is loaded."""
        saved = json.loads(state.cpu().numpy().tobytes())
        if saved["version"] != _VERSION:
            raise ValueError(f"the state dict has version {saved['version']}, and this warploom reads {_VERSION}")
        theirs, ours = saved["shapes"], self._shapes()
        for name in theirs | ours:
            if theirs.get(name) != ours.get(name):
                there, here = (shapes.get(name, "absent") for shapes in (theirs, ours))
                raise ValueError(f"the state dict is of another network: {name} is {there} there and {here} here")
        for name, module in self._ours().items():
            module.configure(*saved["settings"][name])
        self.report = Report(*saved["report"])
