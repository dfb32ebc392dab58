"""A model of the collectives' flag protocols, for `warploom verify`.

`kernels` mirrors the device code, on the ranks of `world`. `memory` holds the rules, and `run` judges a scenario.
"""

from collections.abc import Iterable, Iterator
from types import ModuleType

from warploom.comm.protocols import kernels
from warploom.comm.protocols.memory import Fault
from warploom.comm.protocols.mutants import MUTANTS, planted
from warploom.comm.protocols.run import Run, Scenario
from warploom.comm.protocols.scenarios import FAMILIES, WORLDS
from warploom.pipeline import Verdict
from warploom.pipeline.checker.describe import counted

_SHOWN_STEPS = 16
_FIXES = {
    "deadlock": "Every wait needs a signal that does not depend on it, and must end on an abort or a timeout.",
    "early-read": "Read only after acquiring a message or flag that the writer released.",
    "overwrite": "Write only after acquiring a message or flag that the last user released.",
    "outside-call": "Touch a peer's tensor only between the handshake and the last barrier.",
    "stale-flag": "Count every barrier and send on the block's epoch, and keep it between calls.",
    "not-vacant": "Clear each slot in the call that reads it.",
    "split-overflow": "Follow the last sum with a barrier that carries the overflow bit.",
    "wrong-result": "Read only what was written for this call, and poison the result after any abort.",
    "no-alarm": "Set the abort flag on every rank, and poison the result if any block has failed.",
    "false-alarm": "Abort only on a timeout, or when every flag message is in and one differs.",
}


def _check(name: str, bounds: str, scenarios: Iterable[Scenario], code: ModuleType) -> tuple[Verdict, int]:
    runs = actions = 0
    for scenario in scenarios:
        run = Run(scenario, code)
        try:
            run.run()
        except Fault as fault:
            trace = tuple(" ".join(map(str, event)) for event in run.history.log)
            shown = [f"{number}. {step}" for number, step in enumerate(trace, 1)][-_SHOWN_STEPS:]
            shown[:0] = [f"(steps 1 to {len(trace) - len(shown)} folded)"] * (len(trace) > len(shown))
            cause, mend = f"{fault.cause[0].upper()}{fault.cause[1:]} {scenario}", _FIXES[fault.kind]
            return Verdict(name, bounds, fault.kind, cause, mend, trace, _shown=tuple(shown)), actions + len(trace)
        runs, actions = runs + 1, actions + len(run.history.log)
    return Verdict(name, f"{bounds} ({counted(runs, 'scenario')}, {counted(actions, 'action')})"), actions


class Collective:
    """The protocol of one kernel."""

    def __init__(self, kernel: str) -> None:
        self.kernel, self.name = kernel, f"collective {kernel}"

    def check(self, code: ModuleType = kernels) -> Iterator[tuple[Verdict, int]]:
        """A verdict for each family of scenarios and number of ranks, with the actions that it took."""
        for family, bounds in FAMILIES.items():
            for ranks in WORLDS:
                yield _check(self.name, f"{ranks} ranks, {bounds}", family(self.kernel, ranks), code)

    def try_mutants(self) -> dict[str, bool]:
        """Whether each was caught."""
        mutants = (mutant for mutant in MUTANTS if self.kernel in mutant.kernels)
        return {mutant.name: not all(verdict for verdict, _ in self.check(planted(mutant))) for mutant in mutants}
