"""Declarations and kernels that the pipeline tests share."""

import runpy
from pathlib import Path

import torch

from warploom import pipeline as pl

KIB = 1024
EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def barrier_events(actions):
    """A model's actions as a trace shows them. A kernel may expect fewer bytes than were declared."""
    return [
        (action.kind, action.barrier.name, action.barrier.slot, value)
        for action in actions
        if (value := {"wait": action.value, "arrive": action.blocks[:1], "expect": ()}.get(action.kind)) is not None
    ]


def assert_follows_model(launch, first_block, steps, peers=None):
    """Every warp of one cluster did exactly what the model, which the checker accepts, says that it does."""
    protocol = launch.plan.protocol(steps, peers)
    assert pl.check(protocol).ok
    assert not launch.dropped
    traced = {}
    for event in launch.events:
        if 0 <= event.block - first_block < protocol.blocks:
            value = {"wait": event.value, "arrive": (event.value,), "expect": ()}[event.kind]
            traced.setdefault((event.block - first_block, event.role), []).append(
                (event.kind, event.barrier, event.slot, value)
            )
    modelled = {(role.block, role.name): barrier_events(role.actions) for role in protocol.roles}
    assert traced == {who: events for who, events in modelled.items() if events}


# Everything at once: a buffer for each tile and two for each step, multicast, ping-pong, a second consumer, one that
# consumers write, uneven registers, and a last buffer that fits only where the others were.
BASE, PART, EXTRA = pl.Buffer("Base", 512), pl.Buffer("Part", 32 * KIB), pl.Buffer("Extra", 512, stages=2)
RESULT, LAST = pl.Buffer("Result", 512), pl.Buffer("Last", 200 * KIB)
LOADER, MATH = pl.Role("Loader"), pl.Role("Math", 8, teams=2, registers=170)
STORER = pl.Role("Storer", 4)
EVERYTHING = pl.Pipeline(
    "everything",
    pl.Tiles(
        LOADER.loads(BASE),
        MATH.reads(BASE),
        pl.Steps(
            LOADER.loads(PART, shared_by=pl.Peers("pair", 2)),
            LOADER.loads(EXTRA),
            MATH.reads(PART),
            MATH.reads(EXTRA),
            STORER.reads(PART),
        ),
        MATH.writes(RESULT),
        STORER.reads(RESULT),
    ),
    LOADER.loads(LAST),
    STORER.reads(LAST),
)
EVERYTHING_SOURCE = """
constexpr int WIDTH = 128, PART_FLOATS = Part::BYTES / 4, LAST_FLOATS = Last::BYTES / 4;

void load(const Arguments& a, const Pipe& pipe) {
  Writer<Loader, Base> bases(pipe);
  Writer<Loader, Part> parts(pipe);
  Writer<Loader, Extra> extras(pipe);
  for (int tile = 0, at = 0; tile < a.tiles; tile++) {
    const auto base = bases.acquire();
    base.expect();
    base.load(Bytes{a.x + (blockIdx.x + tile) * WIDTH, Base::BYTES});
    for (int step = 0; step < a.steps[tile]; step++, at++) {
      const auto part = parts.acquire();
      part.expect();
      const int half = cluster_rank() * PART_FLOATS / 2;
      part.multicast(parts.receivers(), Bytes{a.x + at * WIDTH + half, Part::BYTES / 2}, half * sizeof(float));
      const auto extra = extras.acquire();
      extra.expect();
      extra.load(Bytes{a.x + 2 * at * WIDTH, Extra::BYTES});
    }
  }
  bases.finish(pipe), parts.finish(pipe), extras.finish(pipe);
  const auto last = Writer<Loader, Last>(pipe).acquire();
  last.expect();
  last.load(Bytes{a.x, Last::BYTES});
}

void add(const Arguments& a, const Pipe& pipe) {
  const int i = Math::warp_in_team() * LANES + lane_index();
  Reader<Math, Base> bases(pipe);
  Reader<Math, Part> parts(pipe);
  Reader<Math, Extra> extras(pipe);
  Writer<Math, Result> results(pipe);
  Turn<Math> turn;
  for (int tile = 0; tile < a.tiles; tile++) {
    const int steps = a.steps[tile];
    if (tile % Math::TEAMS != Math::team()) {
      bases.skip(1), results.skip(1), parts.skip(steps), extras.skip(steps);
      continue;
    }
    turn.take();
    const auto base = bases.wait();
    float sum = base.data<Base, float>()[i];
    bases.release(base);
    for (int step = 0; step < steps; step++) {
      const auto part = parts.wait();
      sum += part.data<Part, float>()[i];
      parts.release(part);
      const auto extra = extras.wait();
      sum += extra.data<Extra, float>()[i];
      extras.release(extra);
    }
    const auto result = results.acquire();
    result.data<Result, float>()[i] = sum;
    result.publish();
    turn.pass();
  }
  bases.finish(pipe), parts.finish(pipe), extras.finish(pipe), results.finish(pipe);
}

void store(const Arguments& a, const Pipe& pipe) {
  const int i = Storer::warp() * LANES + lane_index();
  float* out = a.out + blockIdx.x * (a.tiles + 1) * WIDTH + i;
  Reader<Storer, Part> parts(pipe);
  Reader<Storer, Result> results(pipe);
  for (int tile = 0; tile < a.tiles; tile++, out += WIDTH) {
    float sum = 0;
    for (int step = 0; step < a.steps[tile]; step++) {
      const auto part = parts.wait();
      sum += part.data<Part, float>()[PART_FLOATS - WIDTH + i];
      parts.release(part);
    }
    const auto result = results.wait();
    *out = sum + result.data<Result, float>()[i];
    results.release(result);
  }
  parts.finish(pipe), results.finish(pipe);
  *out = Reader<Storer, Last>(pipe).wait().data<Last, float>()[i * (LAST_FLOATS / WIDTH)];
}

void run(const Arguments& a) {
  const Pipe pipe = start_pipeline();
  if (Math::is_mine()) Math::run([&] { add(a, pipe); });
  else if (Storer::is_mine()) Storer::run([&] { store(a, pipe); });
  else Loader::run([&] { if (Loader::elect()) load(a, pipe); });
}
"""
EVERYTHING_PARAMETERS = {"x": torch.float32, "steps": torch.int32, "tiles": int, "out": torch.float32}


def everything_kernel():
    return pl.Kernel("everything", EVERYTHING_SOURCE, EVERYTHING_PARAMETERS, pipeline=EVERYTHING, cluster=2)


def everything_reference(x, steps, blocks):
    rows, at, out = x.view(-1, 128), 0, []
    for tile, count in enumerate(steps):
        shared = sum(rows[k] + rows[k + PART.nbytes // 512 - 1] + rows[2 * k] for k in range(at, at + count))
        out.append(rows[tile : tile + blocks] + shared)
        at += count
    return torch.stack([*out, x[: LAST.nbytes // 4 : LAST.nbytes // 512].expand(blocks, -1)], 1)


GROUPS_SOURCE = """
template <class Group> void exercise(const Arguments& a, Group& group) {
  const i64 thread = blockIdx.x * THREADS + threadIdx.x;
  float values[LANES];
  UNROLL for (int i = 0; i < LANES; i++) values[i] = a.x[thread * LANES + i];
  float* out = a.out + thread * 6;
  for (int round = 0; round < 3; round++) {
    out[0] = group.sum(values[0]);
    out[1] = group.max(values[1]);
    const Share sum = group.reduce_scatter(values), most = group.template reduce_scatter<Max>(values);
    out[2] = sum.index, out[3] = sum.index < 0 ? 0 : sum.value, out[4] = most.index < 0 ? 0 : most.value;
  }
  // A relay, which goes wrong if a barrier lets anyone through early or fails to publish a store.
  const i64 first = thread / a.size * a.size, next = a.mask == -1 ? first + (thread - first + 33) % a.size : thread;
  float baton = thread;
  for (int round = 0; round < 20; round++) {
    if ((thread / LANES + round) % 7 == 0) __nanosleep(2000);
    a.relay[thread] = baton;
    if constexpr (SAME<Group, ThisWarp>) group.sync();
    else group.arrive(), group.wait();
    baton = a.relay[next];
    group.sync();
  }
  out[5] = baton;
}

void run(const Arguments& a) {
  [[maybe_unused]] __shared__ ClusterScratch scratch;
  if (!(a.mask >> lane_index() & 1)) return;
  MAKE_GROUP;
  exercise(a, group);
}
"""
GROUPS = {
    "warp": "ThisWarp group(a.mask)",
    "block": "ThisBlock group(scratch)",
    "cluster": "ThisCluster group(scratch)",
    "grid": "ThisGrid group(scratch, a.grid)",
}


def group_kernel(level, threads, cluster=1):
    parameters = {"x": torch.float32, "out": torch.float32, "relay": torch.float32, "size": int, "mask": int}
    source = GROUPS_SOURCE.replace("MAKE_GROUP", GROUPS[level])
    return pl.Kernel("groups", source, parameters, threads=threads, cluster=cluster, cooperative=level == "grid")
