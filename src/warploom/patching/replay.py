"""One decode step on tensors that never move, compiled as one graph and replayed from a CUDA graph."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer
from transformers.masking_utils import create_masks_for_generate

from warploom.compiler import masks
from warploom.runtime.capture import GraphPool, lock
from warploom.runtime.settings import settings
from warploom.torch_private.aten import zero_all
from warploom.torch_private.dynamo import maybe_mark_dynamic
from warploom.torch_private.subclasses import inner_tensors

_generating: list[int] = []  # the thread of each call of `generate` that is under way


class _Layer(StaticLayer):
    """All layers share one length, which the host sets, so a step that is run twice does no harm."""

    keys: Tensor
    values: Tensor

    def __init__(self, like: Any, capacity: int, length: Tensor) -> None:
        super().__init__(max_cache_len=capacity)
        self.keys, self.values = (t.new_zeros(*t.shape[:2], capacity, t.shape[3]) for t in (like.keys, like.values))
        self.cumulative_length, self.is_initialized = length, True
        for tensor in self.keys, self.values:
            maybe_mark_dynamic(tensor, 2)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        place = self.cumulative_length[None]
        return self.keys.index_copy_(2, place, key_states), self.values.index_copy_(2, place, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0


def signature_of(cache: Any) -> Any:
    """All but the capacity that a static cache must share with a dynamic cache."""
    tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    stream = torch.cuda.current_stream(tensors[0].device) if tensors[0].is_cuda else None
    return [(t.shape[:2], t.shape[3], t.dtype, t.device) for t in tensors], stream, torch.is_inference_mode_enabled()


class StaticDecoder:
    """The inputs and the static KV cache of a decode step, and the graph that has their addresses."""

    def __init__(self, like: Any, capacity: int) -> None:
        self.signature, self.capacity = signature_of(like), capacity
        batch, device = like.layers[0].keys.shape[0], like.layers[0].keys.device
        self.tokens, self.positions = (torch.zeros(batch, 1, dtype=torch.long, device=device) for _ in range(2))
        self.length = torch.zeros((), dtype=torch.long, device=device)
        self.padding = torch.zeros(batch, dtype=torch.long, device=device)  # how many tokens, all on the left
        self.layers = [_Layer(layer, capacity, self.length) for layer in like.layers]
        self.nbytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers)
        self.cache = Cache(layers=list(self.layers))
        self.start = self.end = 0  # the tokens that the dynamic cache lacks
        self.replay: Callable[[], Tensor] | None = None
        self.recorded: Any = None

    def load(self, cache: Any, mask: Tensor | None) -> None:
        """A sliding layer holds only its last keys, and the mask hides those before them."""
        self.start = self.end = cache.get_seq_length()
        # An earlier call may have left NaN, which a layer that PyTorch serves would spread.
        zero_all([tensor for own in self.layers for tensor in (own.keys, own.values)])
        for own, layer in zip(self.layers, cache.layers, strict=True):
            held = slice(self.end - layer.keys.shape[2], self.end)
            own.keys[:, :, held], own.values[:, :, held] = layer.keys, layer.values
        self.padding[:] = 0 if mask is None else (mask == 0).sum(1)

    def unload(self, cache: Any) -> None:
        new = slice(self.start, self.end)
        for index, own in enumerate(self.layers if self.end > self.start else ()):
            cache.update(own.keys[:, :, new], own.values[:, :, new], index)
        self.start = self.end

    def record(self, compiled: Callable[..., Any], args: Sequence[Any], index: int) -> None:
        """Make `replay` give output `index` of a call that has just run. The graph is kept if the call is the same."""
        inputs = (part for argument in args for part in inner_tensors(argument))
        places = [(a.data_ptr(), a.shape, a.stride(), a.dtype) if isinstance(a, Tensor) else a for a in inputs]
        if self.recorded != (wanted := (compiled, places, settings.disable)):
            self.replay = self.recorded = None
            with lock:  # so that no other thread starts to generate
                if set(_generating) <= {threading.get_ident()}:
                    self.replay, self.recorded = capture(lambda: compiled(*args)[index], self.tokens.device), wanted


def step(
    model: Any, forward: Callable[..., Any], decoder: StaticDecoder, cache_name: str, options: dict[str, Any]
) -> Tensor:
    """What is compiled. Only the masks' ranges are read, so the masks themselves are never stored."""

    def padded(mask: Tensor) -> Tensor:
        hidden = torch.arange(mask.shape[-1], device=mask.device) < decoder.padding[:, None, None, None]
        mask = mask & ~hidden if mask.dtype is torch.bool else mask.masked_fill(hidden, torch.finfo(mask.dtype).min)
        masks.annotate(mask, whole=True)
        return mask

    like = decoder.layers[0].keys.new_empty(decoder.tokens.shape[0], 1, 0)
    made: Any = create_masks_for_generate(model.config, like, None, decoder.cache, decoder.positions)
    made = {kind: padded(mask) for kind, mask in made.items()} if isinstance(made, dict) else padded(made)
    inputs = {"input_ids": decoder.tokens, "position_ids": decoder.positions, "attention_mask": made}
    return forward(**inputs, **{cache_name: decoder.cache}, **options).logits


def capture(call: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    if device.type != "cuda":
        return call
    graph = GraphPool(device).capture(call)
    graph.retained.clear()  # `generate` compares the addresses and holds the weights, which may be freed between calls

    def replay() -> Tensor:
        graph.replay()
        return graph.result

    return replay


@contextlib.contextmanager
def generating() -> Iterator[None]:
    """While one thread captures, PyTorch fails any other that draws random numbers, as a sampling `generate` does."""
    with lock:
        _generating.append(threading.get_ident())
    try:
        yield
    finally:
        _generating.remove(threading.get_ident())
