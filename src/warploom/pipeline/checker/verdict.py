"""What the checker found."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Verdict:
    """True only if every interleaving within `bounds` was covered and none has a fault. A pipeline's `fault` is:

    deadlock, or its special cases fresh-parity (each side first waits on parity 0) and self-wait;
    early-read, wrong-step (nothing ever writes that step there) or overwrite (before a read or write has ended);
    lapped-phase (a phase ends unseen), extra-arrival, byte-range (a transaction count overflows) or unmade-barrier;
    early-exit (while a peer or a copy still needs the block); or cut-off (the search reached its limit).
    """

    name: str
    bounds: str
    fault: str | None = None  # a short kind, such as "deadlock"
    cause: str = ""
    mend: str = ""
    trace: tuple[str, ...] = ()  # every step of a schedule that reaches the fault
    shortest: bool = False  # no schedule reaches any fault in fewer steps
    _shown: tuple[str, ...] = field(default=(), repr=False)  # the trace, numbered and folded

    @property
    def ok(self) -> bool:
        return self.fault is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"{self.name}: no fault in any interleaving.\nBounds: {self.bounds}."
        lines = [f"{self.name}: {self.fault}", self.cause]
        if self.trace:
            lines.append(
                "The shortest trace to any fault:"
                if self.shortest
                else "A trace of just what leads up to this fault (too large a protocol to rule out a shorter one):"
            )
            lines += [f"  {line}" for line in self._shown]
        return "\n".join([*lines, f"To mend: {self.mend}", f"Bounds: {self.bounds}."])

    def as_dict(self) -> dict[str, Any]:
        plain = {key: getattr(self, key) for key in ("name", "ok", "fault", "cause", "mend", "bounds", "shortest")}
        return {**plain, "trace": list(self.trace)}
