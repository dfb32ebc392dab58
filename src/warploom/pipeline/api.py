"""All that follows from a declaration, within sm_90's limits."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod

from warploom.pipeline.dataflow import Flow, Ring
from warploom.pipeline.declare import (
    KEEPS,
    LOADS,
    MAX_CLUSTER,
    MAX_REGISTERS,
    READS,
    SENDS,
    WRITES,
    Buffer,
    Pipeline,
    Role,
    check_count,
)
from warploom.pipeline.memory import EMPTY, FULL, TILE_ALIGNMENT, Memory
from warploom.pipeline.protocol import MOST_BYTES, Protocol
from warploom.pipeline.registers import LANES, seat_roles
from warploom.runtime.integers import round_up

SM_SHARED_BYTES = 228 * 1024
SYSTEM_BYTES = 1024  # of that, for each block


def _stages(ring: Ring, deepest: int) -> int:
    return ring.fixed_stages or max(deepest if ring.every_step else 1, ring.fewest_stages if ring.loops else 1)


def _fit(pipeline: Pipeline, flow: Flow) -> Memory:
    """The deepest rings that fit. Memory is reused only where that gains a stage, since it costs a barrier."""
    for ring in flow.rings:
        if (loaded := sum(map(ring.loaded_bytes, flow.roles))) > MOST_BYTES:
            raise ValueError(f"a step loads {loaded} bytes of {ring.name}, but a barrier counts at most {MOST_BYTES}")
        if ring.loops and (ring.fixed_stages or pipeline._max_stages) < ring.fewest_stages:
            raise ValueError(
                f"{ring.name} may have {ring.fixed_stages or pipeline._max_stages} stages, but with "
                f"{ring.fewest_stages - 1} groups in flight it needs {ring.fewest_stages}"
            )
    budget = SM_SHARED_BYTES // pipeline._blocks_per_sm - SYSTEM_BYTES - round_up(pipeline._reserve, TILE_ALIGNMENT)
    shallowest = min(2, pipeline._max_stages)
    for deepest in range(pipeline._max_stages, shallowest - 1, -1):
        stages = {ring: _stages(ring, deepest) for ring in flow.rings}
        if deepest > shallowest and any(stages[ring] * sum(b.nbytes for b in ring.buffers) > budget for ring in stages):
            continue  # one ring alone is too large, which is quicker to see than to lay them all out
        for reuse in False, True:
            memory = Memory(flow, stages, reuse)
            if memory.nbytes <= budget:
                return memory
    needs = ", ".join(f"{ring.name} {memory.stages[ring]} x {memory.slot_bytes[ring]}" for ring in flow.rings)
    raise ValueError(f"the buffers need {memory.nbytes} bytes of shared memory ({needs}), but a block has {budget}")


def _table(*rows: Sequence[object]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(f"{cell!s:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    )


class Plan:
    """A pipeline with its stages, barriers, registers and addresses worked out. It prints as tables."""

    def __init__(self, pipeline: Pipeline) -> None:
        if not isinstance(pipeline, Pipeline):
            raise TypeError(f"pipeline must be a Pipeline, not a {type(pipeline).__name__}")
        self.pipeline = pipeline
        self._flow = Flow(pipeline)
        self._seats = seat_roles(self._flow.roles, pipeline._blocks_per_sm)
        self._memory = _fit(pipeline, self._flow)
        self.threads = LANES * sum(seat.warps for role, seat in self._seats.items() if not role.beside)
        self.shared_bytes = self._memory.nbytes
        if not self._cluster_shapes():
            fewest = prod(peers._sizes[0] for peers in self._flow.peers)
            raise ValueError(f"the peers make clusters of at least {fewest} blocks, but the limit is {MAX_CLUSTER}")

    def stages_of(self, buffer: Buffer) -> int:
        if buffer not in self._flow.ring_of:
            raise ValueError(f"buffer must be one of this pipeline's, not {buffer!r}")
        return self._memory.stages[self._flow.ring_of[buffer]]

    def registers_of(self, role: Role) -> int:
        """The most that each of its threads may use."""
        if role not in self._seats:
            raise ValueError(f"role must be one of this pipeline's, not {role!r}")
        return min(self._seats[role].registers, MAX_REGISTERS)

    @property
    def stages(self) -> int:
        """Of the deepest ring."""
        return max(self._memory.stages.values())

    def source(self) -> str:
        """The C++ types that a kernel is written against."""
        from warploom.pipeline.emit import emit

        return emit(self)

    def protocol(self, steps: Sequence[int], peers: Mapping[str, int] | None = None) -> Protocol:
        """What every warp of a cluster does, given the steps in each tile and the size of each set of peers."""
        from warploom.pipeline.lower import lower

        if not isinstance(steps, Sequence):
            raise TypeError(f"steps must be a list with a count for each tile, not {steps!r}")
        if not isinstance(peers, Mapping | None):
            raise TypeError(f"peers must map names to sizes, not be {peers!r}")
        for count in steps:
            check_count("each of steps", count, least=0)
        sizes = {each.name: each._sizes[0] for each in self._flow.peers} | dict(peers or {})
        if sizes not in self._cluster_shapes():
            raise ValueError(f"peers must be one of {self._cluster_shapes()}, not {sizes}")
        return lower(self, tuple(steps), sizes)

    def protocols(self) -> list[Protocol]:
        """For each cluster shape: uneven tiles that wrap every ring twice. For the largest also no work at all."""
        memory, shapes = self._memory, self._cluster_shapes()
        slow = max((stages for ring, stages in memory.stages.items() if not ring.every_step), default=1)
        teams = max(role.teams for role in self._flow.roles)
        steps = [self.stages + 1, 0, 1, self.stages]
        steps += [tile % 3 for tile in range(len(steps), 2 * max(slow, teams) + 1)]
        return [*(self.protocol(steps, shape) for shape in shapes), *(self.protocol(s, shapes[-1]) for s in ((), (0,)))]

    def _cluster_shapes(self) -> list[dict[str, int]]:
        peers = self._flow.peers
        shapes = sorted(
            (sizes for sizes in product(*(each._sizes for each in peers)) if prod(sizes) <= MAX_CLUSTER), key=prod
        )
        return [{each.name: size for each, size in zip(peers, sizes, strict=True)} for sizes in shapes]

    def _buffer_rows(self) -> Iterator[Sequence[object]]:
        yield "Buffer", "Bytes", "Stages", "Offset", "Stride", "Filled", "By", "For", "Reuses"
        memory = self._memory
        for buffer, ring in self._flow.ring_of.items():
            writers = [placed.use for placed in ring.writers if buffer in placed.use.buffers]
            by = {f"{use.role.name} {use.kind}{f' with {use.peers.name}' if use.peers else ''}": 0 for use in writers}
            yield (
                buffer.name,
                buffer.nbytes,
                memory.stages[ring],
                memory.spans[ring].start + memory.in_slot[buffer],
                memory.slot_bytes[ring],
                "-" if ring.roles(KEEPS) else "each step" if ring.every_step else "each tile" if ring.loops else "once",
                ", ".join(by),
                ", ".join(role.name for role in ring.roles(READS)) or "-",
                ", ".join(old.name for old in memory.follows[ring]) or "-",
            )

    def _barrier_rows(self) -> Iterator[Sequence[object]]:
        yield "Barrier", "Slots", "Offset", "Arrivals", "Bytes", "Waited for by", "First parity"
        for (owner, kind), barriers in self._memory.barriers.items():
            nbytes: object = 0
            if not isinstance(owner, Ring):
                waiters, parity = [owner], f"1 for {'warpgroup' if owner.relay else 'team'} 0, else 0"
            elif kind == FULL:
                waiters, parity = owner.roles(READS), "0"
                nbytes = "as sent" if owner.sent else sum(map(owner.loaded_bytes, self._flow.roles))
            else:
                waiters, parity = owner.roles(LOADS, WRITES, SENDS, KEEPS), "1" if kind == EMPTY else "0"
            arrivals = f"{barriers.arrivals} x {barriers.peers.name}" if barriers.peers else barriers.arrivals
            yield (
                barriers.name,
                barriers.slots,
                barriers.offset,
                arrivals,
                nbytes,
                ", ".join(r.name for r in waiters),
                parity,
            )

    def __str__(self) -> str:
        roles = [
            (role.name, f"{seat.first_warp}-{seat.first_warp + role.warps - 1}", role.teams, self.registers_of(role))
            for role, seat in self._seats.items()
        ]
        return "\n\n".join(
            [
                f"{self.pipeline.name}: {self.threads} threads, {self.shared_bytes} bytes of shared memory",
                _table(("Role", "Warps", "Teams", "Registers"), *roles),
                _table(*self._buffer_rows()),
                _table(*self._barrier_rows()),
            ]
        )
