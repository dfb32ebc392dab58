"""A plan as C++ types, built from those of include/pipeline.cuh."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from warploom.pipeline.dataflow import Ring
from warploom.pipeline.declare import KEEPS, LOADS, READS, SENDS, WRITES, Role
from warploom.pipeline.memory import EMPTY, FREE, FULL, TURN
from warploom.pipeline.registers import LANES, even_share

if TYPE_CHECKING:
    from warploom.pipeline.api import Plan


def _barriers(plan: "Plan", owner: Ring | Role, kind: str) -> str:
    found = plan._memory.barriers.get((owner, kind))
    return f"detail::Barriers<{found.offset}, {found.slots}, {found.arrivals}>" if found else "void"


def _role(plan: "Plan", index: int, role: Role) -> str:
    seat, start = plan._seats[role], even_share(plan.threads // LANES, plan.pipeline._blocks_per_sm)
    numbers = (
        index,
        seat.first_warp,
        role.warps,
        seat.warps,
        role.teams,
        start,
        start if role.beside else seat.registers,
    )
    hosts = any(other.beside == role for other in plan._flow.roles)
    return (
        f"using {role.name} = detail::Role<{', '.join(map(str, numbers))}, {hosts:d}, {_barriers(plan, role, TURN)}>;"
    )


def _ring(plan: "Plan", name: str, ring: Ring) -> Iterator[str]:
    memory, roles = plan._memory, plan._flow.roles
    yield f"struct {name} {{"
    yield f"  static constexpr u32 OFFSET = {memory.spans[ring].start}, STAGE_BYTES = {memory.slot_bytes[ring]};"
    yield f"  static constexpr u32 STAGES = {memory.stages[ring]};"
    yield f"  static constexpr bool SHARED = {int(bool(ring.peers))}, SENT = {int(ring.sent)};"
    for kind in LOADS, WRITES, SENDS, READS, KEEPS:
        yield f"  static constexpr u32 {kind.upper()} = {sum(1 << roles.index(role) for role in ring.roles(kind))};"
    loaded = "".join(f"role == {roles.index(role)} ? {ring.loaded_bytes(role)} : " for role in ring.roles(LOADS))
    yield f"  static constexpr u32 loaded_bytes(int role) {{ return {loaded}0; }}"
    for kind in FULL, EMPTY, FREE:
        yield f"  using {kind.title()} = {_barriers(plan, ring, kind)};"
    peers = f"pipe.{ring.peers.name}" if ring.peers else "{}"
    yield f"  static INLINE Peers peers(const Pipe& pipe) {{ return {peers}; }}"
    yield "  static INLINE void release_memory(const Pipe& pipe);"
    yield "};"


def emit(plan: "Plan") -> str:
    flow, memory = plan._flow, plan._memory
    names = {ring: f"Channel{index}" for index, ring in enumerate(flow.rings)}
    lines = [
        '#include "include/pipeline.cuh"',
        f"constexpr int THREADS = {plan.threads}, BLOCKS_PER_SM = {plan.pipeline._blocks_per_sm};",
        f"struct Pipe {{ {' '.join(f'Peers {peers.name};' for peers in flow.peers)} }};",
        *(_role(plan, index, role) for index, role in enumerate(flow.roles)),
        "namespace detail {",
        *(line for ring in flow.rings for line in _ring(plan, names[ring], ring)),
    ]
    for ring in flow.rings:
        heirs = " ".join(f"release_memory_to<{names[h]}>(pipe);" for h in flow.rings if ring in memory.follows[h])
        lines.append(f"INLINE void {names[ring]}::release_memory(const Pipe& pipe) {{ {heirs} }}")
    lines.append("}")
    for buffer, ring in flow.ring_of.items():
        lines.append(
            f"using {buffer.name} = detail::Buffer<detail::{names[ring]}, {memory.in_slot[buffer]}, {buffer.nbytes}>;"
        )
    inits = [
        f"    {_barriers(plan, *key)}::init({f'pipe.{barriers.peers.name}.count' if barriers.peers else 1});"
        for key, barriers in memory.barriers.items()
    ]
    defaults = " = {whole_cluster()}" if len(flow.peers) == 1 else "" if flow.peers else " = {}"
    clustered = " || ".join(f"pipe.{peers.name}.count > 1" for peers in flow.peers) or "false"
    lines += [
        f"INLINE Pipe start_pipeline(const Pipe& pipe{defaults}) {{",
        f"  detail::start({clustered}, [&] {{",
        *inits,
        "  });",
        "  return pipe;",
        "}",
    ]
    return "\n".join(lines)
