"""A plan as C++ types, built from those of include/pipeline.cuh."""

from collections.abc import Iterator

from warploom.pipeline.dataflow import Channel, Dataflow
from warploom.pipeline.declare import KEEPS, LOADS, READS, SENDS, WRITES, Role
from warploom.pipeline.memory import EMPTY, FREE, FULL, TURN, Memory
from warploom.pipeline.registers import Warps


def _barriers(memory: Memory, owner: Channel | Role, kind: str) -> str:
    found = memory.barriers.get((owner, kind))
    return f"detail::Barriers<{found.offset}, {found.slots}, {found.arrivals}>" if found else "void"


def _role(role: Role, roles: list[Role], warps: Warps, memory: Memory) -> str:
    (first, size, registers), at_launch = warps.of[role], warps.registers_at_launch
    final = at_launch if role.beside else registers
    numbers = roles.index(role), first, role.warps, size, role.teams, at_launch, final
    hosts, order = any(other.beside == role for other in roles), _barriers(memory, role, TURN)
    return f"using {role.name} = detail::Role<{', '.join(map(str, numbers))}, {hosts:d}, {order}>;"


def _channel(name: str, channel: Channel, roles: list[Role], memory: Memory) -> Iterator[str]:
    yield f"struct {name} {{"
    yield f"  static constexpr u32 OFFSET = {memory.spans[channel].start}, STAGE_BYTES = {memory.stage_bytes[channel]};"
    yield f"  static constexpr u32 STAGES = {memory.stages[channel]};"
    yield f"  static constexpr bool SHARED = {bool(channel.peers):d}, SENT = {channel.sent:d};"
    for kind in LOADS, WRITES, SENDS, READS, KEEPS:
        yield f"  static constexpr u32 {kind.upper()} = {sum(1 << roles.index(role) for role in channel.roles(kind))};"
    loaded = "".join(f"role == {roles.index(role)} ? {channel.loaded_bytes(role)} : " for role in channel.roles(LOADS))
    yield f"  static constexpr u32 loaded_bytes(int role) {{ return {loaded}0; }}"
    for kind in FULL, EMPTY, FREE:
        yield f"  using {kind.title()} = {_barriers(memory, channel, kind)};"
    peers = f"pipe.{channel.peers.name}" if channel.peers else "{}"
    yield f"  static INLINE Peers peers(const Pipe& pipe) {{ return {peers}; }}"
    yield "  static INLINE void release_memory(const Pipe& pipe);"
    yield "};"


def emit(flow: Dataflow, warps: Warps, memory: Memory) -> Iterator[str]:
    names = {channel: f"Channel{index}" for index, channel in enumerate(flow.channels)}
    yield '#include "include/pipeline.cuh"'
    yield f"constexpr int THREADS = {warps.threads}, BLOCKS_PER_SM = {warps.blocks_per_sm};"
    yield f"struct Pipe {{ {' '.join(f'Peers {peers.name};' for peers in flow.peers)} }};"
    yield from (_role(role, flow.roles, warps, memory) for role in flow.roles)
    yield "namespace detail {"
    for channel, name in names.items():
        yield from _channel(name, channel, flow.roles, memory)
    for channel, name in names.items():
        releases = " ".join(f"release_memory_to<{names[new]}>(pipe);" for new in names if channel in memory.reuses[new])
        yield f"INLINE void {name}::release_memory(const Pipe& pipe) {{ {releases} }}"
    yield "}"
    for buffer, channel in flow.channel_of.items():
        offset = memory.offset_in_stage[buffer]
        yield f"using {buffer.name} = detail::Buffer<detail::{names[channel]}, {offset}, {buffer.nbytes}>;"
    default = " = {whole_cluster()}" if len(flow.peers) == 1 else "" if flow.peers else " = {}"
    clustered = " || ".join(f"pipe.{peers.name}.count > 1" for peers in flow.peers) or "false"
    yield f"INLINE Pipe start_pipeline(const Pipe& pipe{default}) {{\n  detail::start({clustered}, [&] {{"
    for key, made in memory.barriers.items():
        yield f"    {_barriers(memory, *key)}::init({f'pipe.{made.peers.name}.count' if made.peers else 1});"
    yield "  });\n  return pipe;\n}"
