"""The checker. `machine` holds the rules, `proof` covers all interleavings at once, `search` one by one."""

from warploom.pipeline.check.decide import check
from warploom.pipeline.check.verdict import Verdict

__all__ = ["Verdict", "check"]
