"""A policy overrides its base's hooks by name alone, so a misspelt one would silently leave the default in force."""

import re
from collections import Counter
from pathlib import Path

import pytest

from warploom import gemm
from warploom.gemm.policies.operand_a import FusedNorm, OperandA
from warploom.gemm.policies.operand_b import OperandB

HEADERS = {path.name: path.read_text() for path in Path(gemm.__file__).parent.rglob("*.cuh")}
FUNCTION, TYPE = r"^ .*\bINLINE [^(]*?(\w+)\(", r"^ +(?:using|struct) (\w+) [=:{]"


def unused_members(headers):
    """The functions, types and constants that some struct declares, and whose names appear nowhere else."""
    code = re.sub(r"//.*", "", "\n".join(headers.values()))
    constants = re.findall(r"(\w+) = ", "".join(re.findall(r"static constexpr [^;]*", code)))
    declared = Counter(re.findall(FUNCTION, code, re.MULTILINE) + re.findall(TYPE, code, re.MULTILINE) + constants)
    return {name for name, count in declared.items() if len(re.findall(rf"\b{name}\b", code)) == count}


def test_every_member_of_a_cpp_policy_is_used():
    assert not unused_members(HEADERS)


@pytest.mark.parametrize(
    ("header", "hook"),
    [
        ("gathered_a.cuh", "receive"),
        ("scaled_a.cuh", "prefetch_scales"),
        ("block_scaled_b.cuh", "of_k_block"),
        ("scaled_b.cuh", "Scales"),
        ("block_sparse.cuh", "EMPTY_TILES"),
    ],
)
def test_a_misspelt_hook_is_found(header, hook):
    assert unused_members(HEADERS | {header: re.sub(rf"\b{hook}\b", "misspelt", HEADERS[header])}) == {"misspelt"}


def descendants(base):
    return [each for child in base.__subclasses__() for each in (child, *descendants(child))]


@pytest.mark.parametrize("policy", descendants(OperandA) + descendants(OperandB))
def test_a_python_policy_only_overrides(policy):
    own = {name for name in vars(policy) if not name.startswith("_") and not name.isupper()}
    fields = vars(policy).get("__annotations__", {})  # of a dataclass
    assert own - set(dir(policy.__base__)) - set(fields) == ({"fuses"} if policy is FusedNorm else set())
