"""`Pipeline` and `Plan`: a declaration, and all that follows from it."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod

from warploom.pipeline.dataflow import Dataflow
from warploom.pipeline.declare import MAX_REGISTERS, MAX_STAGES, Buffer, Loop, Role, Use, check_count
from warploom.pipeline.emit import emit, tables
from warploom.pipeline.lower import lower
from warploom.pipeline.memory import fit_memory
from warploom.pipeline.protocol import Protocol
from warploom.pipeline.registers import Warps
from warploom.runtime.arch import SM90


class Pipeline:
    """A kernel's use of shared memory.

    phases: in order, loops (`Tiles`, `Steps`) or single things that a role does.
    max_stages: the most that a buffer filled in Steps may have.
    blocks_per_sm: how many blocks must fit on an SM together.
    reserve: bytes of shared memory to leave for the kernel's own `__shared__` variables.
    """

    def __init__(
        self, name: str, *phases: Use | Loop, max_stages: int = 8, blocks_per_sm: int = 1, reserve: int = 0
    ) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a pipeline's first argument is its name, not {name!r}")
        if not phases or not all(isinstance(phase, Use | Loop) for phase in phases):
            raise TypeError(f"phases must be one or more Tiles, Steps or things that roles do, not {phases!r}")
        check_count("max_stages", max_stages, most=MAX_STAGES)
        check_count("blocks_per_sm", blocks_per_sm, most=32)
        check_count("reserve", reserve, least=0)
        self.name, self._phases = name, phases
        self._max_stages, self._blocks_per_sm, self._reserve = max_stages, blocks_per_sm, reserve

    def plan(self) -> "Plan":
        """Raises ValueError, with the numbers, if the pipeline does not fit on an SM."""
        return Plan(self)


class Plan:
    """A pipeline with its stages, barriers, registers and addresses worked out. It prints as tables.

    `threads` and `shared_bytes` are those of a block.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        if not isinstance(pipeline, Pipeline):
            raise TypeError(f"pipeline must be a Pipeline, not a {type(pipeline).__name__}")
        self.pipeline = pipeline
        self._flow = Dataflow(pipeline.name, pipeline._phases)
        self._warps = Warps(self._flow.roles, pipeline._blocks_per_sm)
        self._memory = fit_memory(self._flow, pipeline._max_stages, pipeline._blocks_per_sm, pipeline._reserve)
        self.threads, self.shared_bytes = self._warps.threads, self._memory.nbytes
        names = [peers.name for peers in self._flow.peers]
        shapes = sorted(product(*(peers._sizes for peers in self._flow.peers)), key=prod)
        self._cluster_shapes = [dict(zip(names, s, strict=True)) for s in shapes if prod(s) <= SM90.max_cluster]
        if not self._cluster_shapes:
            fewest = prod(shapes[0])
            raise ValueError(f"the peers make clusters of at least {fewest} blocks, but {SM90.max_cluster} is the most")

    def stages_of(self, buffer: Buffer) -> int:
        if buffer not in self._flow.channel_of:
            raise ValueError(f"buffer must be one of this pipeline's, not {buffer!r}")
        return self._memory.stages[self._flow.channel_of[buffer]]

    def registers_of(self, role: Role) -> int:
        """The most that each of its threads may use."""
        if role not in self._warps.of:
            raise ValueError(f"role must be one of this pipeline's, not {role!r}")
        return min(self._warps.of[role].registers, MAX_REGISTERS)

    @property
    def stages(self) -> int:
        """Of the buffer that has the most."""
        return max(self._memory.stages.values())

    def source(self) -> str:
        """The C++ types that a kernel is written against."""
        return "\n".join(emit(self._flow, self._warps, self._memory))

    def protocol(self, steps: Sequence[int], peers: Mapping[str, int] | None = None) -> Protocol:
        """What every warp of a cluster does.

        steps: how many each tile has.
        peers: the size of each set of peers, by name. By default, its smallest.
        """
        if not isinstance(steps, Sequence):
            raise TypeError(f"steps must be a list with a count for each tile, not {steps!r}")
        if not isinstance(peers, Mapping | None):
            raise TypeError(f"peers must map names to sizes, not be {peers!r}")
        for count in steps:
            check_count("each of steps", count, least=0)
        sizes = self._cluster_shapes[0] | dict(peers or {})
        if sizes not in self._cluster_shapes:
            raise ValueError(f"peers must be one of {self._cluster_shapes}, not {sizes}")
        return lower(self._flow, self._warps, self._memory, tuple(steps), sizes)

    def protocols(self) -> list[Protocol]:
        """For each cluster shape, uneven tiles that cycle through all stages twice. For the largest, also no work."""
        memory, shapes = self._memory, self._cluster_shapes
        per_tile = max((stages for channel, stages in memory.stages.items() if not channel.every_step), default=1)
        teams = max(role.teams for role in self._flow.roles)
        steps = [self.stages + 1, 0, 1, self.stages]
        steps += [tile % 3 for tile in range(len(steps), 2 * max(per_tile, teams) + 1)]
        return [*(self.protocol(steps, shape) for shape in shapes), *(self.protocol(s, shapes[-1]) for s in ((), (0,)))]

    def __str__(self) -> str:
        title = f"{self.pipeline.name}: {self.threads} threads, {self.shared_bytes} bytes of shared memory"
        return "\n\n".join([title, *tables(self._flow, self._warps, self._memory)])
