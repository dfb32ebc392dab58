"""AWQ in its "gemm" layout, as AutoAWQ and auto-round write it."""

from torch import Tensor

from warploom.formats.format import Shape
from warploom.formats.nibbles import split_words
from warploom.formats.packed import PackedWeight
from warploom.models.importers.four_bit import SCALES, WORDS, Int4, group_size, words
from warploom.models.importers.layout import Role, Rule, Settings, Tensors, everything, excluding, flag, names, one_of


def _outputs(packed: Tensor, count: int) -> Tensor:
    """A word's nibbles hold its outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    return split_words(packed).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)[:, :count]


class Awq(Int4):
    def roles(self, shape: Shape) -> dict[str, Role]:
        rows, columns = shape[-2:]
        return {
            "qweight": Role(WORDS, [(columns, words(rows))]),
            "scales": Role(SCALES, [(self.groups(columns), rows)]),
            "qzeros": Role(WORDS, [(self.groups(columns), words(rows))], required=not self.symmetric),
        }

    def check(self, tensors: Tensors, shape: Shape) -> None:
        if self.symmetric and "qzeros" in tensors:
            self.check_symmetric("qzeros", _outputs(tensors["qzeros"], shape[0]))

    def pack(self, tensors: Tensors, shape: Shape) -> PackedWeight:
        rows, columns = shape
        zeros = None if self.symmetric else _outputs(tensors["qzeros"], rows).T
        return self.packed(_outputs(tensors["qweight"], rows).T, tensors["scales"].T, zeros, None, columns)


def rules(settings: Settings) -> list[Rule]:
    one_of(settings, "bits", "w_bit", among=[4])
    one_of(settings, "version", "format", among=["gemm"], default="gemm")
    if settings.get("backend") == "llm-awq":  # the other backends are kernels, which read the same files
        raise ValueError("its backend is 'llm-awq', which has a layout of its own")
    layout = Awq(group_size(settings, "group_size", "q_group_size"), not flag(settings, "zero_point", True))
    return [excluding(names(settings, "modules_to_not_convert")), everything(layout)]
