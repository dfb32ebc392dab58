"""Plants one bug at a time, by changing a line of the model's source."""

import inspect
from functools import cache
from types import ModuleType
from typing import NamedTuple

from warploom.comm.call import ALGORITHMS
from warploom.comm.protocols import kernels
from warploom.comm.protocols.world import DIRECT_KERNELS, KERNELS

_EXCHANGES = (*DIRECT_KERNELS, "nvls")
_BARRIERS = (*_EXCHANGES, "one_shot")  # in which one orders data
_SAMPLE = ("one_shot", "two_shot", "ring")  # one of each way to go through a call
_ONE_SHOT, _RING = ("one_shot",), ("ring",)
_HASTY = "; self.failed or self.messages[-1].call == self.code or self.raise_abort()"


class Mutant(NamedTuple):
    name: str
    kernels: tuple[str, ...]  # that rely on the line
    old: str
    new: str = ""


MUTANTS = (
    # The handshake
    Mutant("one half instead of two", KERNELS, "self.own.calls % HALVES", "0"),
    Mutant("messages not cleared", KERNELS, 'self.store(self.message(self.rank, sender), SENTINEL, "clears")', "pass"),
    Mutant("messages read without acquire", _EXCHANGES, "sender), acquire=True)", "sender), acquire=False)"),
    Mutant("no fence before the handshake", _EXCHANGES, "comm.fence()", "pass"),
    Mutant("sizes not compared", (*_SAMPLE, "all_to_all"), "(self.code, expected(at))", "(self.code, got.size)"),
    Mutant("calls not compared", ("broadcast",), "(self.code, expected(at))", "(got.call, expected(at))"),
    # Lamport buffers
    Mutant("one Lamport half", _ONE_SHOT, "(self.half * self.world + sender) * LAMPORT_SIZE", "sender * LAMPORT_SIZE"),
    Mutant("Lamport buffer not cleared", _ONE_SHOT, 'comm.store(comm.lamport(comm.rank, peer)[i], SENTINEL, "clears")'),
    Mutant("no barrier between pieces", _ONE_SHOT, "first and not (yield from comm.barrier())", "False"),
    # Barriers
    Mutant("arrival without release", _BARRIERS, "self.overflows, release=True", "self.overflows, release=False"),
    Mutant("flags read without acquire", (*_BARRIERS, "ring"), "least, acquire=True", "least, acquire=False"),
    Mutant("barrier passes one early", (*_BARRIERS, "ring"), "(flag, self.epoch)", "(flag, self.epoch - 1)"),
    Mutant("epoch not kept between calls", (*_BARRIERS, "ring"), "self.flags.epoch = self.epoch"),
    Mutant("overflow not passed on", ALGORITHMS[1:], "self.epoch, self.overflows,", "self.epoch,"),
    # Exchanges
    Mutant("no closing barrier", _EXCHANGES, "not (yield from comm.barrier()):  # the closing one", "comm.failed:"),
    Mutant(
        "no barrier after staging", _EXCHANGES, "stage(first)\n            if", "stage(first)\n            if False and"
    ),
    Mutant("one round for a direct rank", ("two_shot",), "rounds = 1 if direct", "rounds = 1 if not staged"),
    Mutant("only the rank's own rounds", ("all_to_all",), "*(got.rounds for got in comm.messages)", "needed"),
    # The ring
    Mutant("no wait for filled", _RING, "yield from comm.wait_for(comm.flags.filled, origin + received + 1)", "pass"),
    Mutant("no wait for freed", _RING, "sends and sent >= SLOTS", "False"),
    Mutant("freed one slot early", _RING, "sent + 1 - SLOTS", "sent - SLOTS"),
    Mutant("too few slots", _RING, "SLOTS = 2 * SLICES", "SLOTS = SLICES"),
    Mutant("filled without release", _RING, "origin + sent, release=True", "origin + sent, release=False"),
    Mutant("freed without release", _RING, "origin + received, release=True", "origin + received, release=False"),
    Mutant("sends not counted in the epoch", _RING, "comm.epoch + sends", "comm.epoch"),
    Mutant("no barrier after the last loop", _RING, "\n    yield from comm.barrier()"),
    # Faults
    Mutant("no abort on a disagreement", _SAMPLE, "if self.block == 0:", "if False:"),
    Mutant("abort before every message is in", _SAMPLE, "acquire=True)))", "acquire=True)))" + _HASTY),
    Mutant("peers not told of an abort", ("all_to_all",), "rank.abort_pending = True", "pass"),
    Mutant("no last check of the abort flag", DIRECT_KERNELS, "comm.failed = comm.own.aborted", "pass"),
    Mutant("staging after an abort", ("nvls",), "if staged and not comm.failed", "if staged"),
    Mutant("no timeout", _SAMPLE, "why == TIMEOUT", "False"),
    Mutant("waits ignore the abort flag", _SAMPLE, " self.failed = self.own.aborted", " pass"),
    Mutant("a failed block still sends", _SAMPLE, "if not self.failed:", "if True:"),
)


@cache
def planted(mutant: Mutant) -> ModuleType:
    before, after = inspect.getsource(kernels).split(mutant.old)  # so there is exactly one
    module = ModuleType(kernels.__name__)
    exec(before + mutant.new + after, vars(module))
    return module
