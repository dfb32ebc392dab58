"""How a token's logits choose its experts."""

from dataclasses import dataclass

import torch

from warploom.ops.fields import Runtime, Size
from warploom.runtime import checks

LEAST_TOTAL = 1e-20  # added to the total of a token's weights, since sigmoids can all be zero


@dataclass(frozen=True, eq=False)
class Routing:
    """The options of `wl.route`."""

    top_k: Size
    renormalize: bool = True
    score: str = "softmax"
    bias: torch.Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    group_top: int = 1
    scale: Runtime[float] = 1.0

    def __post_init__(self) -> None:
        """What the cache's key would not tell apart, such as 1 and True."""
        for name in "top_k", "groups", "top_groups", "group_top":
            if type(value := getattr(self, name)) is not int and not isinstance(value, torch.SymInt):
                object.__setattr__(self, name, checks.whole(name, value))
        if type(self.renormalize) is not bool:
            checks.check_flag("renormalize", self.renormalize)
            object.__setattr__(self, "renormalize", bool(self.renormalize))
        if type(self.scale) is not float:
            checks.check_number("scale", self.scale)

    @property
    def ranks_by_logit(self) -> bool:
        """Logits rank as their scores do, and no rounding has tied them."""
        return self.bias is None and (self.group_top == 1 or self.top_groups == self.groups)

    def check(self, logits: torch.Tensor) -> None:
        experts = logits.shape[-1]
        checks.choice("score", self.score, ("softmax", "sigmoid"))
        if self.bias is not None:
            checks.check_tensor("bias", self.bias, (*checks.FLOATS[:3], logits.dtype), logits.device, "logits")
            checks.check_shape("bias", self.bias, (experts,), "one for each expert")
        self.check_choice(experts)

    def check_choice(self, experts: int) -> None:
        if self.groups < 1 or experts % self.groups:
            raise ValueError(f"groups is {self.groups}, but must divide logits' {experts} experts")
        size = experts // self.groups
        whose = "logits'" if self.top_groups == self.groups else "the top groups'"
        for name, value, most, meaning in (
            ("top_groups", self.top_groups, self.groups, f"the {self.groups} groups"),
            ("top_k", self.top_k, size * self.top_groups, f"{whose} {size * self.top_groups} experts"),
            ("group_top", self.group_top, size, f"a group's {size} experts"),
        ):
            if not 1 <= value <= most:
                raise ValueError(f"{name} is {value}, but must be from 1 to {meaning}")
