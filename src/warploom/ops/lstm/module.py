"""`wl.LSTM`: nn.LSTM's arguments and results, around a GEMM and a recurrence for each layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.rnn import PackedSequence

from warploom.ops.dispatch import dispatch
from warploom.ops.linear.api import linear
from warploom.ops.lstm.api import LstmCall, checked_counts
from warploom.runtime import checks
from warploom.torch_private import modules
from warploom.torch_private.tracing import being_traced

State = tuple[Tensor, Tensor]
_OPTIONS = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional", "proj_size")


class LSTM(nn.Module):
    """An nn.LSTM for inference, with the same options, state dict, arguments and results. See `from_torch`."""

    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("a wl.LSTM is made by wl.LSTM.from_torch(torch.nn.LSTM(...))")

    @classmethod
    def from_torch(cls, lstm: nn.LSTM) -> "LSTM":
        """A snapshot: the weights are copied, so later changes to `lstm` do not reach it."""
        _check_source(lstm)
        self = cls.__new__(cls)
        nn.Module.__init__(self)
        for option in _OPTIONS:
            setattr(self, option, getattr(lstm, option))
        for name in modules.lstm_weight_names(lstm):
            copy = getattr(lstm, name).detach().clone(memory_format=torch.contiguous_format)
            self.register_parameter(name, nn.Parameter(copy, requires_grad=False))
        return self.train(lstm.training)

    def flatten_parameters(self) -> None:
        """Does nothing. Models call this on an nn.LSTM for cuDNN's sake."""

    def extra_repr(self) -> str:
        return nn.RNNBase.extra_repr(self)  # type: ignore[arg-type]

    def forward(self, input: Tensor | PackedSequence, hx: State | None = None) -> tuple[Any, State]:
        """The last layer's h at every step, and (h_n, c_n).

        input: [steps, batch, input_size], or [batch, steps, input_size] if batch_first, or [steps, input_size], or a
            PackedSequence.
        hx: (h_0, c_0), each [layers * directions, batch, hidden_size], with no batch if the input has none.
        """
        if self.training and self.dropout and self.num_layers > 1:
            raise RuntimeError(
                f"wl.LSTM is for inference, but is in training mode with dropout={self.dropout}: call .eval()"
            )
        if isinstance(input, PackedSequence):
            return self._packed(input, hx)
        forms = f"[{'batch, steps' if self.batch_first else 'steps, batch'}, input_size] or [steps, input_size]"
        self._check_input(input, "input", (2, 3), forms)
        batched = input.dim() == 3
        x = input.unsqueeze(1) if not batched else input.transpose(0, 1) if self.batch_first else input
        if x.shape[0] == 0:
            raise ValueError(f"input has shape {list(input.shape)}, which is no steps")
        self._check_state(hx, x, x.shape[1:2] if batched else ())
        if not batched:
            y, (h, c) = self._layers(x, None if hx is None else (hx[0].unsqueeze(1), hx[1].unsqueeze(1)), None, 1)
            return y.squeeze(1), (h.squeeze(1), c.squeeze(1))
        y, state = self._layers(x, hx, None, x.shape[1])
        return y.transpose(0, 1) if self.batch_first else y, state

    def _packed(self, packed: PackedSequence, hx: State | None) -> tuple[PackedSequence, State]:
        x, batch_sizes, order, inverse = packed.data, packed.batch_sizes, packed.sorted_indices, packed.unsorted_indices
        self._check_input(x, "input's data", (2,), "[rows, input_size]")
        checks.check_tensor("input's batch_sizes", batch_sizes, checks.INDICES)
        if batch_sizes.dim() != 1 or batch_sizes.shape[0] == 0:
            raise ValueError(
                f"input's batch_sizes has shape {list(batch_sizes.shape)}, but must list one or more steps"
            )
        batch: Any
        if not being_traced([batch_sizes]):
            batch = len(order) if order is not None else int(batch_sizes[0])
            checked_counts(batch_sizes, batch, x.shape[0])
        elif order is not None or hx is not None:  # a shape that the compiler knows, and that the operator will check
            batch = hx[0].shape[-2] if order is None else order.shape[0]  # type: ignore[index]
        else:
            batch = batch_sizes[0].item()
        self._check_state(hx, x, (batch,))
        y, state = self._layers(x, None if hx is None else _reordered(hx, order), batch_sizes, batch)
        return PackedSequence(y, batch_sizes, order, inverse), _reordered(state, inverse)

    def _check_input(self, x: Any, name: str, ranks: tuple[int, ...], forms: str) -> None:
        weight = self._of_layer("weight_ih", 0)[0]
        checks.check_tensor(name, x, (weight.dtype,), weight.device, "the LSTM")
        if x.dim() not in ranks or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{name} has shape {list(x.shape)}, but must be {forms}, with input_size={self.input_size}"
            )

    def _check_state(self, hx: Any, x: Tensor, batch: tuple[int, ...]) -> None:
        if hx is None:
            return
        if not isinstance(hx, tuple | list) or len(hx) != 2:
            given = f"a {type(hx).__name__} of {len(hx)}" if isinstance(hx, tuple | list) else type(hx).__name__
            raise TypeError(f"hx must be a pair (h_0, c_0), not {given}")
        shape = self.num_layers * (1 + self.bidirectional), *batch, self.hidden_size
        for name, tensor in zip(("h_0", "c_0"), hx, strict=True):
            checks.check_tensor(name, tensor, (x.dtype,), x.device, "input")
            checks.check_shape(name, tensor, shape, f"layers * directions, {'batch, ' * len(batch)}hidden_size")

    def _of_layer(self, kind: str, layer: int) -> list[Tensor]:
        """For each direction."""
        if kind.startswith("bias") and not self.bias:
            return []
        return [getattr(self, f"{kind}_l{layer}{suffix}") for suffix in ("", "_reverse")[: 1 + self.bidirectional]]

    def _layers(self, x: Tensor, hx: State | None, batch_sizes: Tensor | None, batch: int) -> tuple[Tensor, State]:
        hs, cs, directions = [], [], 1 + self.bidirectional
        for layer in range(self.num_layers):
            own = slice(layer * directions, (layer + 1) * directions)
            h, c = (None, None) if hx is None else (hx[0][own], hx[1][own])
            weight, reverse_weight, *_ = *self._of_layer("weight_hh", layer), None
            bias, reverse_bias, *_ = *self._of_layer("bias_hh", layer), None, None
            x = linear(x, self._of_layer("weight_ih", layer), self._of_layer("bias_ih", layer) or None)
            x, h, c = dispatch(LstmCall(x, h, c, weight, reverse_weight, bias, reverse_bias, batch_sizes, batch))
            hs.append(h)
            cs.append(c)
        return x, (hs[0], cs[0]) if self.num_layers == 1 else (torch.cat(hs), torch.cat(cs))


def _check_source(lstm: Any) -> None:
    if not isinstance(lstm, nn.LSTM):
        kind = type(lstm)  # ours and torch.ao's have the same name
        raise TypeError(f"lstm must be a torch.nn.LSTM, not {kind.__name__} from {kind.__module__}")
    for method in modules.LSTM_METHODS:
        if method in vars(lstm) or getattr(type(lstm), method) is not getattr(nn.LSTM, method):
            raise TypeError(f"lstm is a {type(lstm).__name__} with a {method} of its own, which wl.LSTM would not run")
    if lstm.proj_size:
        raise ValueError(f"lstm has proj_size={lstm.proj_size}, but wl.LSTM has no projection")
    names, (pre_hooks, hooks) = modules.lstm_weight_names(lstm), modules.hook_tables(lstm)
    if pre_hooks and (derived := [name for name in names if name in vars(lstm)]):
        raise ValueError(
            f"lstm's {derived[0]} is computed by a hook at each call, so it may be out of date: make it a parameter "
            "with torch.nn.utils.prune.remove or remove_weight_norm"
        )
    if pre_hooks or hooks:
        raise ValueError("lstm has forward hooks, which the copy would not run: remove them, and register them on it")
    for name in names:
        if lstm.training and is_parametrized(lstm, name) and not torch.equal(getattr(lstm, name), getattr(lstm, name)):
            raise ValueError(f"lstm's {name} is parametrised, and changes at each call in training mode: call .eval()")


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else (state[0].index_select(1, order), state[1].index_select(1, order))
