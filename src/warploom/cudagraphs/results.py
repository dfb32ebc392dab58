"""What one run of the function returned."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten

from warploom.cudagraphs.arguments import CONSTANTS, Pattern


class Results:
    def __init__(self, returned: Any) -> None:
        self.leaves, self.structure = tree_flatten(returned)
        for leaf in self.leaves:
            if not isinstance(leaf, (Tensor, *CONSTANTS)):
                raise TypeError(
                    f"the function returns a {type(leaf).__name__}, which graphed cannot copy: return tensors and "
                    "plain values in tuples, lists or dicts (a Transformers model needs use_cache=False)"
                )
        self.tensors: list[Tensor] = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.shapes: list[Pattern] = [tuple(tensor.shape) for tensor in self.tensors]
        self.form = self.structure, [leaf.dim() if isinstance(leaf, Tensor) else repr(leaf) for leaf in self.leaves]
