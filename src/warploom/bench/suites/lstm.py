"""An LSTM layer, its input's GEMM included, against cuDNN."""

import copy

from torch import Tensor, float32, nn

import warploom as wl
from warploom.bench.suite import Case, Random, Suite, Variant


def layer(random: Random, steps: int, batch: int, hidden: int) -> Case:
    stock = nn.LSTM(hidden, hidden, device=random.device, dtype=random.dtype).requires_grad_(False)
    ours, exact = wl.LSTM.from_torch(stock), copy.deepcopy(stock).float()
    on_meta = wl.LSTM.from_torch(stock).to("meta")

    def cudnn(x: Tensor) -> Tensor:
        return (exact if x.dtype == float32 else stock)(x)[0]

    return Case(
        inputs=lambda: (random(steps, batch, hidden),),
        ours=lambda x: (on_meta if x.is_meta else ours)(x)[0],
        peers={"cudnn": cudnn},
        flops=16 * steps * batch * hidden**2,
        elements=2 * steps * batch * hidden + 8 * hidden**2,
    )


LSTM = Suite("TxBxH", {"layer": Variant(layer, [(128, 1, 512), (128, 64, 512), (128, 64, 1024)])})
