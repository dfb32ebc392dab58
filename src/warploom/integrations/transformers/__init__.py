"""Importing this registers `attn_implementation="warploom"` and `experts_implementation="warploom"`."""

from functools import partial

from transformers import AttentionInterface, AttentionMaskInterface

from warploom.integrations.transformers import attention, experts
from warploom.runtime.versions import require

__all__: list[str] = []

NAME = "warploom"
# What `wl.optimize` selects in place of each. These leave to the stock function what the kernel cannot do.
IN_PLACE_OF = {"sdpa": "warploom+sdpa", "eager": "warploom+eager"}

require("transformers")
experts.register(NAME)
AttentionInterface.register(NAME, attention.attend)
AttentionMaskInterface.register(NAME, partial(attention.make_mask, None))
for _stock, _name in IN_PLACE_OF.items():
    AttentionInterface.register(_name, partial(attention.attend_if_able, _stock))
    AttentionMaskInterface.register(_name, partial(attention.make_mask, _stock))
