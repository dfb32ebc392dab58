"""What a rank is told when a collective times out, or the ranks disagree."""

from collections.abc import Sequence

import torch

from warploom.comm.call import MAX_RANKS, Call
from warploom.runtime.alarm import check_at_exit

FAULTS = {"ABSENT": 1, "STALLED": 2, "DISAGREED": 3, "OVERLAPPED": 4}
REPORT_WORDS = 6  # the abort flag; then, from a rank that saw a disagreement, both calls, their bytes and the peer
_CONSEQUENCE = "The communicator cannot be used again, and the results of this call and later ones are void"
_LOCAL_HINT = (
    " Between local ranks, a thread that loads a kernel for the first time or synchronises the device waits for the "
    "ranks that have already called, and so never makes the other ranks' calls: warm up first."
)


class CommunicatorError(RuntimeError):
    """A rank died, skipped a call or made a different one."""


def named(ranks: Sequence[int]) -> str:
    *others, last = ranks
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


def absence(ranks: Sequence[int], seconds: float) -> str:
    return f"{named(ranks)} did not join a collective within {seconds:g} s: dead, stuck, or a call behind"


def disagreement(rank: int, mine: tuple[int, int], peer: int, theirs: tuple[int, int]) -> str:
    """Each side is a call's code and its bytes."""
    call, other = Call.of_code(mine[0]), Call.of_code(theirs[0])
    if call == other and call.collective == "all_to_all":
        expected, sent = (nbytes // call.dtype.itemsize for nbytes in (mine[1], theirs[1]))
        return f"in all_to_all, rank {rank} expected {expected} elements from rank {peer}, which sent {sent}"
    return f"rank {rank} called {call.describe(mine[1])}, but rank {peer} called {other.describe(theirs[1])}"


def error(cause: str, hint: str = "") -> CommunicatorError:
    return CommunicatorError(f"{cause}. {_CONSEQUENCE}.{hint}")


def from_report(report: Sequence[int], rank: int, seconds: float, local: bool) -> CommunicatorError:
    abort_flag, code, nbytes, other_code, other_nbytes, peer = report
    fault, reporter = divmod(abort_flag >> MAX_RANKS, 1 << MAX_RANKS)
    suspects = [each for each in range(MAX_RANKS) if abort_flag >> each & 1]
    who, whom = f"rank {reporter}", named(suspects)
    if fault == FAULTS["ABSENT"]:
        return error(absence(suspects, seconds), _LOCAL_HINT * local)
    if fault == FAULTS["STALLED"]:
        return error(f"{whom} stopped in the middle of a collective, and {who} waited {seconds:g} s")
    if fault == FAULTS["OVERLAPPED"]:
        return error(f"{who} ran two collectives at once: order its graphs' replays and its other calls")
    if code or other_code:
        return error(disagreement(rank, (code, nbytes), peer, (other_code, other_nbytes)))
    return error(f"{who} and {whom} disagree on a call's size or options: see {who}'s error")


class FaultReport:
    """The host memory in which a rank's kernels record a fault."""

    def __init__(self, rank: int, seconds: float, notified: set[int] | None = None) -> None:
        """notified: the ranks that have had the error, in a set that local ranks share. None between processes."""
        memory = torch.zeros(REPORT_WORDS, dtype=torch.int64, device="cpu", pin_memory=True)
        self.address, self._words = memory.data_ptr(), memory.numpy().data
        self._rank, self._seconds, self._local = rank, seconds, notified is not None
        self._notified = set() if notified is None else notified
        check_at_exit(self._check_for_process)

    def check(self) -> None:
        if self._words[0]:
            self.dismiss()
            raise from_report(self._words.tolist(), self._rank, self._seconds, self._local)

    def dismiss(self) -> None:
        """The caller knows that the rank has failed."""
        self._notified.add(self._rank)

    @property
    def dismissed(self) -> bool:
        return self._rank in self._notified

    def _check_for_process(self) -> None:
        if not self._notified:
            self.check()
