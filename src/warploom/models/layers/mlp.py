"""A gated MLP."""

from dataclasses import dataclass

from warploom.models.shard import Shard
from warploom.models.spec import Ffn, Linear, Sublayer, Weights, projection


@dataclass(frozen=True)
class Mlp(Ffn):
    gate: Linear
    up: Linear
    down: Linear
    activation: str

    def bind(self, weights: Weights, shard: Shard) -> Sublayer:
        gate_up = projection(weights, self.gate, self.up, activation=self.activation, gated=True)
        down = projection(weights, self.down)
        return lambda x, batch, norm, residual, out: down(gate_up(x, norm=norm), residual=residual, out=out)
