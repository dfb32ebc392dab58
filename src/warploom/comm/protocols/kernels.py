"""The collectives' device code, a block at a time. Each part mirrors the file of its name in comm/kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from warploom.comm.kernels.plan import STRANDS
from warploom.comm.kernels.workspace import HALVES
from warploom.comm.protocols.memory import VACANT, Actor, Cell, Flag, History, Steps
from warploom.comm.protocols.world import MAILBOX, MOST_BLOCKS, Call, Rank, block_staging, total
from warploom.runtime.integers import ceil_div

SLOTS = 2 * STRANDS
BUSY = 2  # vectors that keep a ring's workers busy
UNLIMITED = 1 << 30
LOOK, TIMEOUT = "look", "timeout"  # why a wait wakes, other than a change
Span = list[Cell]
Items = TypeVar("Items", Span, range)


def share(span: Items, index: int, shares: int) -> Items:
    return span[len(span) * index // shares : len(span) * (index + 1) // shares]


class Letter(NamedTuple):
    call: tuple[str, int]
    size: int
    address: Span | None = None
    rounds: int = 0


class Meeting(Actor):
    def __init__(self, history: History, past: int, ranks: list[Rank], rank: int, block: int, a: Call, number: int):
        super().__init__(history, f"block {block} of rank {rank}", number, past)
        self.ranks, self.rank, self.block, self.a, self.own = ranks, rank, block, a, ranks[rank]
        self.world, self.everyone, self.flags = len(ranks), range(len(ranks)), self.own.flags[block]
        self.half, self.clock, self.failed = self.own.calls % HALVES, self.flags.clock, self.own.alarm
        self.block_mail, self.block_staging = MAILBOX // a.blocks, block_staging(self.world, a.blocks)
        self.code, self.span = (a.kernel, a.root), self.mine(self.own.output)
        self.overflows: frozenset = frozenset()
        self.letters: list[Letter] = []

    def mine(self, span: Span) -> Span:
        return share(span, self.block, self.a.blocks)

    def letter(self, owner: int, sender: int) -> Cell:
        return self.ranks[owner].letters[(self.half * MOST_BLOCKS + self.block) * self.world + sender]

    def mail(self, owner: int, sender: int) -> Span:
        return self.ranks[owner].mail[(self.half * self.world + sender) * MAILBOX + self.block * self.block_mail :]

    def staging(self, owner: int) -> Span:
        return self.ranks[owner].staging[self.block * self.block_staging :]

    def finish(self, *terms: tuple) -> tuple:
        """Any sum may be the one that overflows."""
        self.overflows |= {value := total(*terms)}
        return value

    def raise_alarm(self) -> None:
        self.sound_alarm()
        self.own.alarm = True
        for rank in self.ranks:
            rank.told = True

    def wait(self, place: Cell | Flag, over: Callable[[], bool]) -> Steps:
        while not self.failed and not over():
            if why := (yield place):
                if why == TIMEOUT:
                    self.raise_alarm()
                self.failed = self.own.alarm
        return not self.failed

    def wait_for(self, flag: Flag, least: int) -> Steps:
        if (yield from self.wait(flag, lambda: flag.signals[-1].level >= least)):
            self.overflows |= self.observe(flag, least, acquire=True)
            yield None

    def collect(self, slot: Cell, acquire: bool) -> Steps:
        if (yield from self.wait(slot, lambda: slot.value is not VACANT)):
            word = self.receive(slot, acquire)
            yield None
            return word

    def post(self, letter: Callable[[int], Letter]) -> Steps:
        for reader in self.everyone:
            if not self.failed:
                yield from self.send(self.letter(reader, self.rank), letter(reader))

    def hear(self, expected: Callable[[int], int]) -> Steps:
        for sender in self.everyone:
            self.letters.append((yield from self.collect(self.letter(self.rank, sender), acquire=True)))
        if not self.failed and any(heard[:2] != (self.code, expected(at)) for at, heard in enumerate(self.letters)):
            if self.block == 0:
                self.raise_alarm()
            self.failed = self.history.broken = True

    def greet(self) -> Steps:
        yield from self.post(lambda _: Letter(self.code, self.a.size))
        yield from self.hear(lambda _: self.a.size)
        return not self.failed

    def barrier(self) -> Steps:
        if self.failed:
            return False
        self.clock += 1
        for peer in self.ranks:
            yield from self.signal(peer.flags[self.block].arrived[self.rank], self.clock, self.overflows, release=True)
        for flag in self.flags.arrived:
            yield from self.wait_for(flag, self.clock)
        return not self.failed

    def leave(self) -> None:
        for sender in self.everyone:
            self.store(self.letter(self.rank, sender), VACANT, "vacates")
        self.flags.clock = self.clock
        self.own.calls = self.call + 1
        self.own.overflows |= self.overflows
        self.own.spoiled |= self.failed


def barrier(m: Meeting) -> Steps:
    yield from m.greet()


def one_shot(m: Meeting) -> Steps:
    yield from m.post(lambda _: Letter(m.code, m.a.size))
    for first in range(0, max(1, len(m.span)), m.block_mail):
        if first and not (yield from m.barrier()):
            return
        piece = m.span[first : first + m.block_mail]
        for i, cell in enumerate(piece):
            for peer in () if m.failed else m.everyone:
                yield from m.send(m.mail(peer, m.rank)[i], m.load(cell))
        if first == 0:
            yield from m.hear(lambda _: m.a.size)
        for i, cell in enumerate(piece):
            terms = []
            for peer in m.everyone:
                terms.append((yield from m.collect(m.mail(m.rank, peer)[i], acquire=False)))
                m.store(m.mail(m.rank, peer)[i], VACANT, "vacates")
            if not m.failed:
                m.store(cell, m.finish(*terms))


def offer(
    m: Meeting,
    parts: list[Span],
    work: Callable[[list[Span], slice], None],
    *,
    common: bool = False,
    copy_in: bool = True,
    copy_out: bool = False,
    sizes: tuple[list[int], list[int]] | None = None,
) -> Steps:
    """parts: by reader. work: takes every rank's piece, and the round. sizes: those sent and those expected."""
    sent, expected = sizes or ([m.a.size] * m.world,) * 2
    piece = m.block_staging if common else m.block_staging // m.world
    staged = m.rank not in m.a.direct
    crews = range((1 if common else m.world) if staged and not m.failed else 0)

    def stage(first: int) -> None:
        for reader in crews if copy_in else ():
            m.copy(parts[reader][first : first + piece], m.staging(m.rank)[reader * piece :])

    stage(0)
    if staged:
        m.fence()
    needed = max(ceil_div(len(part), piece) for part in parts)
    yield from m.post(lambda reader: Letter(m.code, sent[reader], None if staged else parts[reader], needed))
    yield from m.hear(expected.__getitem__)
    if m.failed:
        return
    direct = all(heard.address is not None for heard in m.letters)
    rounds = 1 if direct else max(1, *(heard.rounds for heard in m.letters))
    for first in range(0, rounds * piece, piece):
        if first:
            stage(first)
            if not (yield from m.barrier()):
                return
        now = slice(first, first + (UNLIMITED if direct else piece))
        pieces = [
            m.staging(sender)[0 if common else m.rank * piece :] if heard.address is None else heard.address[now]
            for sender, heard in enumerate(m.letters)
        ]
        work(pieces, now)
        if not (yield from m.barrier()):  # the closing one
            return
        for reader in crews if copy_out else ():
            m.copy(m.staging(m.rank)[reader * piece :], parts[reader][now])
    if any(heard.address is not None for heard in m.letters):  # a peer that gave up may have reused its tensor
        m.failed = m.own.alarm


def _slices(m: Meeting) -> list[Span]:
    return [share(m.span, rank, m.world) for rank in m.everyone]


def two_shot(m: Meeting) -> Steps:
    def work(pieces: list[Span], now: slice) -> None:
        for i in range(len(slices[m.rank][now])):
            value = m.finish(*[m.load(piece[i]) for piece in pieces])
            for piece in pieces:
                m.store(piece[i], value)

    yield from offer(m, slices := _slices(m), work, copy_out=True)


nvls = two_shot  # with every rank staged, and the switch making the same loads and stores


def reduce_scatter(m: Meeting) -> Steps:
    def work(pieces: list[Span], now: slice) -> None:
        for i, cell in enumerate(m.span[now]):
            m.store(cell, m.finish(*[m.load(piece[i]) for piece in pieces]))

    yield from offer(m, [m.mine(share(m.own.input, reader, m.world)) for reader in m.everyone], work)


def gather(m: Meeting) -> Steps:
    sent = [[m.own.input[i] for i in m.a.part(m.rank, reader)] for reader in m.everyone]
    received = [len(m.a.part(sender, m.rank)) + m.a.surplus * (sender == 0) for sender in m.everyone]

    def work(pieces: list[Span], now: slice) -> None:
        for sender, piece in enumerate(pieces):
            m.copy(piece, m.mine(m.own.output[sum(received[:sender]) :][: received[sender]])[now])

    sizes = [len(part) for part in sent], received
    yield from offer(m, [m.mine(part) for part in sent], work, common=m.a.kernel == "all_gather", sizes=sizes)


all_gather = all_to_all = gather


def broadcast(m: Meeting) -> Steps:
    def work(pieces: list[Span], now: slice) -> None:
        for rank, piece in enumerate(pieces):
            if rank != m.a.root:
                m.copy(pieces[m.a.root][: len(slices[m.rank][now])], piece)

    yield from offer(m, slices := _slices(m), work, copy_in=m.rank == m.a.root, copy_out=m.rank != m.a.root)


def ring(m: Meeting) -> Steps:
    if not (yield from m.greet()):
        return
    previous, following = (m.rank - 1) % m.world, (m.rank + 1) % m.world
    steps, capacity, origin = 2 * m.world - 1, m.block_staging // SLOTS, m.clock
    received = sent = 0

    def work(step: int, chunk: Span) -> None:
        incoming = m.staging(m.rank)[received % SLOTS * capacity :]
        outgoing = m.staging(following)[sent % SLOTS * capacity :]
        for i, cell in enumerate(chunk):
            value: Any = m.load(incoming[i]) if step else ()
            if step < m.world:
                value = (m.finish if step == m.world - 1 else total)(value, m.load(cell))
            if step < steps - 1:
                m.store(outgoing[i], value)
            if step >= m.world - 1:
                m.store(cell, value)

    for first in range(0, len(m.span), m.world * STRANDS * capacity):
        lap = m.span[first : first + m.world * STRANDS * capacity]
        strands = STRANDS if len(lap) > m.world * min(capacity, BUSY) else 1
        for step in range(steps):
            receives, sends = step > 0, step < steps - 1
            for strand in range(strands):
                if receives:
                    yield from m.wait_for(m.flags.filled, origin + received + 1)
                if sends and sent >= SLOTS:
                    yield from m.wait_for(m.flags.freed, origin + sent + 1 - SLOTS)
                if m.failed:
                    return
                work(step, share(share(lap, (m.rank + steps - step) % m.world, m.world), strand, strands))
                received, sent, m.clock = received + receives, sent + sends, m.clock + sends
                if sends:
                    yield from m.signal(m.ranks[following].flags[m.block].filled, origin + sent, release=True)
                if receives:
                    yield from m.signal(m.ranks[previous].flags[m.block].freed, origin + received, release=True)
    yield from m.barrier()
