"""The collectives' device code, a block at a time. Each part mirrors its namesake in comm/kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from warploom.comm.kernels.plan import SLICES
from warploom.comm.kernels.workspace import HALVES
from warploom.comm.protocols.memory import SENTINEL, Actor, Cell, Flag, History, Steps
from warploom.comm.protocols.world import LAMPORT_SIZE, MAX_BLOCKS, Call, Rank, block_staging, total
from warploom.runtime.integers import ceil_div

SLOTS = 2 * SLICES
MIN_SLICE = 2  # vectors that keep a ring's workers busy
UNLIMITED = 1 << 30
POLL, TIMEOUT = "look", "timeout"  # why a wait wakes, other than a change
Span = list[Cell]
Items = TypeVar("Items", Span, range)


def partition(span: Items, index: int, parts: int) -> Items:
    return span[len(span) * index // parts : len(span) * (index + 1) // parts]


class FlagMessage(NamedTuple):
    call: tuple[str, int]
    size: int
    address: Span | None = None
    rounds: int = 0


class BlockComm(Actor):
    def __init__(self, history: History, past: int, ranks: list[Rank], rank: int, block: int, a: Call, number: int):
        super().__init__(history, f"block {block} of rank {rank}", number, past)
        self.ranks, self.rank, self.block, self.a, self.own = ranks, rank, block, a, ranks[rank]
        self.world, self.everyone, self.flags = len(ranks), range(len(ranks)), self.own.flags[block]
        self.half, self.epoch, self.failed = self.own.calls % HALVES, self.flags.epoch, self.own.aborted
        self.block_lamport, self.block_staging = LAMPORT_SIZE // a.blocks, block_staging(self.world, a.blocks)
        self.code, self.span = (a.kernel, a.root), self.mine(self.own.output)
        self.overflows: frozenset = frozenset()
        self.messages: list[FlagMessage] = []

    def mine(self, span: Span) -> Span:
        return partition(span, self.block, self.a.blocks)

    def message(self, owner: int, sender: int) -> Cell:
        return self.ranks[owner].messages[(self.half * MAX_BLOCKS + self.block) * self.world + sender]

    def lamport(self, owner: int, sender: int) -> Span:
        start = (self.half * self.world + sender) * LAMPORT_SIZE + self.block * self.block_lamport
        return self.ranks[owner].lamport[start:]

    def staging(self, owner: int) -> Span:
        return self.ranks[owner].staging[self.block * self.block_staging :]

    def add_up(self, *terms: tuple) -> tuple:
        """Any sum may be the one that overflows."""
        self.overflows |= {value := total(*terms)}
        return value

    def raise_abort(self) -> None:
        self.record_abort()
        self.own.aborted = True
        for rank in self.ranks:
            rank.abort_pending = True

    def wait(self, place: Cell | Flag, over: Callable[[], bool]) -> Steps:
        while not self.failed and not over():
            if why := (yield place):
                if why == TIMEOUT:
                    self.raise_abort()
                self.failed = self.own.aborted
        return not self.failed

    def wait_for(self, flag: Flag, least: int) -> Steps:
        if (yield from self.wait(flag, lambda: flag.signals[-1].level >= least)):
            self.overflows |= self.observe(flag, least, acquire=True)
            yield None

    def collect(self, slot: Cell, acquire: bool) -> Steps:
        if (yield from self.wait(slot, lambda: slot.value is not SENTINEL)):
            word = self.receive(slot, acquire)
            yield None
            return word

    def send_messages(self, message: Callable[[int], FlagMessage]) -> Steps:
        for reader in self.everyone:
            if not self.failed:
                yield from self.send(self.message(reader, self.rank), message(reader))

    def receive_messages(self, expected: Callable[[int], int]) -> Steps:
        for sender in self.everyone:
            self.messages.append((yield from self.collect(self.message(self.rank, sender), acquire=True)))
        if not self.failed and any(got[:2] != (self.code, expected(at)) for at, got in enumerate(self.messages)):
            if self.block == 0:
                self.raise_abort()
            self.failed = self.history.broken = True

    def handshake(self) -> Steps:
        yield from self.send_messages(lambda _: FlagMessage(self.code, self.a.size))
        yield from self.receive_messages(lambda _: self.a.size)
        return not self.failed

    def barrier(self) -> Steps:
        if self.failed:
            return False
        self.epoch += 1
        for peer in self.ranks:
            yield from self.signal(peer.flags[self.block].arrived[self.rank], self.epoch, self.overflows, release=True)
        for flag in self.flags.arrived:
            yield from self.wait_for(flag, self.epoch)
        return not self.failed

    def finish(self) -> None:
        for sender in self.everyone:
            self.store(self.message(self.rank, sender), SENTINEL, "clears")
        self.flags.epoch = self.epoch
        self.own.calls = self.call + 1
        self.own.overflows |= self.overflows
        self.own.poisoned |= self.failed


def barrier(comm: BlockComm) -> Steps:
    yield from comm.handshake()


def one_shot(comm: BlockComm) -> Steps:
    yield from comm.send_messages(lambda _: FlagMessage(comm.code, comm.a.size))
    for first in range(0, max(1, len(comm.span)), comm.block_lamport):
        if first and not (yield from comm.barrier()):
            return
        piece = comm.span[first : first + comm.block_lamport]
        for i, cell in enumerate(piece):
            for peer in () if comm.failed else comm.everyone:
                yield from comm.send(comm.lamport(peer, comm.rank)[i], comm.load(cell))
        if first == 0:
            yield from comm.receive_messages(lambda _: comm.a.size)
        for i, cell in enumerate(piece):
            terms = []
            for peer in comm.everyone:
                terms.append((yield from comm.collect(comm.lamport(comm.rank, peer)[i], acquire=False)))
                comm.store(comm.lamport(comm.rank, peer)[i], SENTINEL, "clears")
            if not comm.failed:
                comm.store(cell, comm.add_up(*terms))


def exchange(
    comm: BlockComm,
    parts: list[Span],
    work: Callable[[list[Span], slice], None],
    *,
    same_part: bool = False,
    copy_in: bool = True,
    copy_out: bool = False,
    sizes: tuple[list[int], list[int]] | None = None,
) -> Steps:
    """parts: by reader. work: takes every rank's piece, and the round. sizes: those sent and those expected."""
    sent, expected = sizes or ([comm.a.size] * comm.world,) * 2
    piece = comm.block_staging if same_part else comm.block_staging // comm.world
    staged = comm.rank not in comm.a.direct
    readers = range((1 if same_part else comm.world) if staged and not comm.failed else 0)

    def stage(first: int) -> None:
        for reader in readers if copy_in else ():
            comm.copy(parts[reader][first : first + piece], comm.staging(comm.rank)[reader * piece :])

    stage(0)
    if staged:
        comm.fence()
    needed = max(ceil_div(len(part), piece) for part in parts)
    yield from comm.send_messages(lambda to: FlagMessage(comm.code, sent[to], None if staged else parts[to], needed))
    yield from comm.receive_messages(expected.__getitem__)
    if comm.failed:
        return
    direct = all(got.address is not None for got in comm.messages)
    rounds = 1 if direct else max(1, *(got.rounds for got in comm.messages))
    for first in range(0, rounds * piece, piece):
        if first:
            stage(first)
            if not (yield from comm.barrier()):
                return
        now = slice(first, first + (UNLIMITED if direct else piece))
        pieces = [
            comm.staging(sender)[0 if same_part else comm.rank * piece :] if got.address is None else got.address[now]
            for sender, got in enumerate(comm.messages)
        ]
        work(pieces, now)
        if not (yield from comm.barrier()):  # the closing one
            return
        for reader in readers if copy_out else ():
            comm.copy(comm.staging(comm.rank)[reader * piece :], parts[reader][now])
    if any(got.address is not None for got in comm.messages):  # a peer that timed out may have reused its tensor
        comm.failed = comm.own.aborted


def _by_rank(comm: BlockComm, span: Span) -> list[Span]:
    return [partition(span, rank, comm.world) for rank in comm.everyone]


def two_shot(comm: BlockComm) -> Steps:
    def work(pieces: list[Span], now: slice) -> None:
        for i in range(len(slices[comm.rank][now])):
            value = comm.add_up(*[comm.load(piece[i]) for piece in pieces])
            for piece in pieces:
                comm.store(piece[i], value)

    yield from exchange(comm, slices := _by_rank(comm, comm.span), work, copy_out=True)


nvls = two_shot  # with every rank staged, and the switch making the same loads and stores


def reduce_scatter(comm: BlockComm) -> Steps:
    def work(pieces: list[Span], now: slice) -> None:
        for i, cell in enumerate(comm.span[now]):
            comm.store(cell, comm.add_up(*[comm.load(piece[i]) for piece in pieces]))

    yield from exchange(comm, [comm.mine(part) for part in _by_rank(comm, comm.own.input)], work)


def gather(comm: BlockComm) -> Steps:
    sent = [[comm.own.input[i] for i in comm.a.part(comm.rank, reader)] for reader in comm.everyone]
    received = [len(comm.a.part(sender, comm.rank)) + comm.a.surplus * (sender == 0) for sender in comm.everyone]

    def work(pieces: list[Span], now: slice) -> None:
        for sender, piece in enumerate(pieces):
            comm.copy(piece, comm.mine(comm.own.output[sum(received[:sender]) :][: received[sender]])[now])

    parts, sizes = [comm.mine(part) for part in sent], ([len(part) for part in sent], received)
    yield from exchange(comm, parts, work, same_part=comm.a.kernel == "all_gather", sizes=sizes)


all_gather = all_to_all = gather


def broadcast(comm: BlockComm) -> Steps:
    def work(pieces: list[Span], now: slice) -> None:
        for rank, piece in enumerate(pieces):
            if rank != comm.a.root:
                comm.copy(pieces[comm.a.root][: len(slices[comm.rank][now])], piece)

    slices, is_root = _by_rank(comm, comm.span), comm.rank == comm.a.root
    yield from exchange(comm, slices, work, copy_in=is_root, copy_out=not is_root)


def ring(comm: BlockComm) -> Steps:
    if not (yield from comm.handshake()):
        return
    previous, following = (comm.rank - 1) % comm.world, (comm.rank + 1) % comm.world
    steps, capacity, origin = 2 * comm.world - 1, comm.block_staging // SLOTS, comm.epoch
    upstream, downstream = (comm.ranks[rank].flags[comm.block] for rank in (previous, following))
    received = sent = 0

    def work(step: int, span: Span) -> None:
        incoming = comm.staging(comm.rank)[received % SLOTS * capacity :]
        outgoing = comm.staging(following)[sent % SLOTS * capacity :]
        for i, cell in enumerate(span):
            value: Any = comm.load(incoming[i]) if step else ()
            if step < comm.world:
                value = (comm.add_up if step == comm.world - 1 else total)(value, comm.load(cell))
            if step < steps - 1:
                comm.store(outgoing[i], value)
            if step >= comm.world - 1:
                comm.store(cell, value)

    for first in range(0, len(comm.span), comm.world * SLICES * capacity):
        loop = comm.span[first : first + comm.world * SLICES * capacity]
        slices = SLICES if len(loop) > comm.world * min(capacity, MIN_SLICE) else 1
        for step in range(steps):
            receives, sends = step > 0, step < steps - 1
            for s in range(slices):
                if receives:
                    yield from comm.wait_for(comm.flags.filled, origin + received + 1)
                if sends and sent >= SLOTS:
                    yield from comm.wait_for(comm.flags.freed, origin + sent + 1 - SLOTS)
                if comm.failed:
                    return
                work(step, partition(partition(loop, (comm.rank + steps - step) % comm.world, comm.world), s, slices))
                received, sent, comm.epoch = received + receives, sent + sends, comm.epoch + sends
                if sends:
                    yield from comm.signal(downstream.filled, origin + sent, release=True)
                if receives:
                    yield from comm.signal(upstream.freed, origin + received, release=True)
    yield from comm.barrier()
