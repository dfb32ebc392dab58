// How a kernel uses a declared pipeline: Writer (producer), Reader (consumer), Keeper and Turn (order barrier), over
// the role and buffer types that pipeline/emit.py generates. A Channel is one multistage buffer with its barriers, as a
// Pipeline is in CUTLASS. pipeline/lower.py is the checker's model of this file.
#pragma once
#include "include/sync/mbarrier.cuh"
#include "include/copy/tma.cuh"

struct Pipe;

namespace detail {

// An order barrier among a role's warpgroups: each takes it before it issues a step's wgmmas, and passes it on straight
// after. Without `relay=True`, this does nothing.
template <class R> class Relay {
  static constexpr bool ENABLED = R::TEAMS == 1 && !SAME<typename R::OrderBarriers, void>;
  static constexpr int GROUPS = R::WARPS / GROUP_WARPS;
  int group = R::warp() / GROUP_WARPS;
  u32 step = 0;

 public:
  INLINE void take() {
    if constexpr (ENABLED) R::OrderBarriers::at(group, step).wait((step ^ (group == 0)) & 1);
  }
  INLINE void pass() {
    if constexpr (ENABLED) R::OrderBarriers::at(group == GROUPS - 1 ? 0 : group + 1, step++).arrive();
  }
};

// ALLOTTED_WARPS counts the rest of its last warpgroup too: idle warps, and those of any roles that it HOSTS.
// Its threads have AT_LAUNCH registers, until `run` makes that REGISTERS.
template <int ROLE, int FIRST_WARP, int WARP_COUNT, int ALLOTTED_WARPS, int TEAM_COUNT, int AT_LAUNCH, int REGISTERS,
          bool HOSTS, class Order>
struct Role {
  static constexpr int INDEX = ROLE, FIRST = FIRST_WARP, WARPS = WARP_COUNT;
  static constexpr int TEAMS = TEAM_COUNT, TEAM_WARPS = WARPS / TEAMS;
  using OrderBarriers = Order;
  using Relay = detail::Relay<Role>;

  static constexpr bool is_among(u32 roles) { return roles >> INDEX & 1; }
  static INLINE bool is_mine() { return static_cast<u32>(warp()) < ALLOTTED_WARPS; }
  static INLINE int warp() { return warp_index() - FIRST_WARP; }
  static INLINE int team() { return TEAMS == 1 ? 0 : warp() / TEAM_WARPS; }
  static INLINE int warp_in_team() { return static_cast<u32>(warp()) % TEAM_WARPS; }
  // True in the one thread of each team that issues its loads.
  static INLINE bool elect() { return (TEAM_WARPS == 1 || warp_in_team() == 0) && elect_lane(); }

  template <class Body> static INLINE void run(Body body) {
    static_assert(!HOSTS, "roles are beside this one: run them from a second argument");
    run(body, [] {});
  }
  // `others` runs in the rest of the role's warpgroup, where any roles beside it are.
  template <class Body, class Others> static INLINE void run(Body body, Others others) {
    if constexpr (REGISTERS > AT_LAUNCH) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    if constexpr (REGISTERS < AT_LAUNCH) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    if (ALLOTTED_WARPS == WARPS || warp() < WARPS) body();
    else others();
  }
};

template <class ItsChannel, u32 OFFSET_IN_STAGE, u32 BYTE_COUNT> struct Buffer {
  using Channel = ItsChannel;
  static constexpr u32 OFFSET = Channel::OFFSET + OFFSET_IN_STAGE, BYTES = BYTE_COUNT, STAGES = Channel::STAGES;
};

template <class Init> INLINE void start(bool clustered, Init init) {
  if (warp_index() == 0 && elect_lane()) {
    init();
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  if (clustered) sync_cluster_relaxed();
}

// A block with no peers sends nothing, so a buffer for that reuses no memory.
template <class Channel> INLINE bool reuses_memory(const Pipe& pipe) {
  return !SAME<typename Channel::Free, void> && (!Channel::SENT || Channel::peers(pipe).count > 1);
}

template <class Channel> INLINE void acquire_memory(const Pipe& pipe) {
  if constexpr (!SAME<typename Channel::Free, void>)
    if (reuses_memory<Channel>(pipe)) Channel::Free::at(0).wait(0);
}

template <class Successor> INLINE void release_memory_to(const Pipe& pipe) {
  if (!reuses_memory<Successor>(pipe)) return;
  fence_async_proxy();  // the successor may be filled by TMA
  if constexpr (Successor::SHARED) Successor::Free::at(0).arrive(Successor::peers(pipe));
  else Successor::Free::at(0).arrive();
}

// One stage of every buffer in a channel.
template <class Channel> class Stage {
 public:
  INLINE Stage(u32 index = 0, u32 step = 0) : index(index), step(step) {}

  // From the start of dynamic shared memory, as shared_address, shared_at and wgmma's descriptors take it.
  template <class B> INLINE u32 offset() const {
    static_assert(SAME<typename B::Channel, Channel>, "these buffers do not share their stages: see the plan");
    return B::OFFSET + index * Channel::STAGE_BYTES;
  }
  template <class B, class T> INLINE T* data() const { return &shared_at<T>(offset<B>()); }

 protected:
  u32 index, step;
};

template <class Channel> class PipelineState {
 public:
  // Past the stages of another ping-pong team's tile.
  INLINE void skip(u32 steps) {
    phase ^= (index + steps) / Channel::STAGES & 1;
    index = (index + steps) % Channel::STAGES;
    step += steps;
  }

 protected:
  static constexpr bool CYCLES = !SAME<typename Channel::Empty, void>;  // or is filled only once
  u32 index = 0, phase = 0, step = 0;  // `step` is compiled in only for trace and debug modes
  Peers peers;

  INLINE explicit PipelineState(const Pipe& pipe) : peers(Channel::peers(pipe)) {}
  template <class Current> INLINE Current advance() {
    const Current current(index, step++);
    if (++index == Channel::STAGES) index = 0, phase ^= 1;
    return current;
  }
};

}  // namespace detail

// The producer's end of the channel that holds buffer B, which it loads, writes or sends.
template <class R, class B, class Channel = typename B::Channel> class Writer : public detail::PipelineState<Channel> {
  static_assert(R::is_among(Channel::LOADS | Channel::WRITES | Channel::SENDS),
                "the pipeline does not have this role fill this buffer");

 public:
  class Stage : public detail::Stage<Channel> {
    INLINE detail::Barrier full() const { return Channel::Full::at(this->index, this->step); }
    template <class C> INLINE u32 target(u32 at) const { return shared_address(this->template offset<C>() + at); }

   public:
    using detail::Stage<Channel>::Stage;

    // By the loading thread, before its loads: all that the role loads into this stage, less what it leaves out.
    INLINE void expect(u32 omitted_bytes = 0) const {
      static_assert(R::is_among(Channel::LOADS), "this role loads nothing here");
      full().expect(Channel::loaded_bytes(R::INDEX) - omitted_bytes);
    }
    // A Box or Bytes, to byte `at` of buffer C.
    template <class C = B, class From>
    INLINE void load(const From& from, u32 at = 0, u64 policy = DEFAULT_POLICY) const {
      from.load(target<C>(at), full().address, policy);
    }
    template <class C = B, class From>
    INLINE void multicast(u16 blocks, const From& from, u32 at = 0, u64 policy = DEFAULT_POLICY) const {
      from.multicast(blocks, target<C>(at), full().address, policy);
    }
    // The producer's commit: by every warp that writes, after its stores.
    INLINE void publish() const {
      static_assert(R::is_among(Channel::WRITES), "this role writes nothing here");
      fence_async_proxy();
      full().arrive();
    }
    // The same, if some of them are cp.async copies. A consumer calls fence_async_proxy before a wgmma reads those.
    INLINE void publish_when_copied() const {
      static_assert(R::is_among(Channel::WRITES), "this role writes nothing here");
      full().await_copies();
      full().arrive();
    }
    // By every warp that sends: its part of the bytes that this block will receive.
    INLINE void expect_sent(u32 bytes) const {
      static_assert(Channel::SENT, "nothing is sent here");
      if (lane_index() == 0) full().expect(bytes);
    }
    INLINE void send(int rank, u32 at, float4 values) const {
      store_to_peer(peer_address(target<B>(0), rank) + at, peer_address(full().address, rank), values);
    }
  };

  INLINE explicit Writer(const Pipe& pipe) : detail::PipelineState<Channel>(pipe) {
    detail::acquire_memory<Channel>(pipe);
  }

  // The next stage, once its consumers have released it.
  INLINE Stage acquire() {
    if constexpr (Writer::CYCLES) Channel::Empty::at(this->index, this->step).wait(this->phase ^ 1);
    return this->template advance<Stage>();
  }
  // A stage of the prologue again, for loads that had to wait.
  INLINE Stage revisit(u32 step) const { return {step, step}; }
  // The peers, as the mask that a multicast takes.
  INLINE u16 receivers() const {
    u16 mask = 0;
    for (int i = 0; i < this->peers.count; i++) mask |= 1 << this->peers.rank(i);
    return mask;
  }
  // The producer's tail: consumers in other blocks must not signal this one after it has exited.
  INLINE void finish(const Pipe&) {
    if (Writer::CYCLES && this->peers.count > 1) ROLLED for (int i = 0; i < Channel::STAGES; i++) acquire();
  }
};

// The consumer's end of the channel that holds buffer B. Every call is by a whole warp.
template <class R, class B, class Channel = typename B::Channel>
class Reader : public detail::PipelineState<Channel>, detail::ReleaseWatch {
  static_assert(R::is_among(Channel::READS), "the pipeline does not have this role read this buffer");

 public:
  class Stage : public detail::Stage<Channel> {
    friend Reader;
    INLINE detail::Barrier empty() const { return Channel::Empty::at(this->index, this->step); }

   public:
    using detail::Stage<Channel>::Stage;
  };

  INLINE explicit Reader(const Pipe& pipe) : detail::PipelineState<Channel>(pipe) {}

  // The next stage, once it is full.
  INLINE Stage wait() {
    Channel::Full::at(this->index, this->step).template wait<Channel::SENT>(this->phase);
    return this->template advance<Stage>();
  }
  // In the order of `wait`, and only when no wgmma or TMA store of this warp still reads the stage.
  INLINE void release(const Stage& stage) const {
    if constexpr (Reader::CYCLES && Channel::LOADS) fence_async_proxy();
    release_after_mma(stage);
  }
  // Straight after mma_wait, for a stage that only wgmma has read, which needs no fence.
  INLINE void release_after_mma(const Stage& stage) const {
    if constexpr (detail::WATCHING && Reader::CYCLES) watch_release(stage.empty().address, stage.step);
    if constexpr (Reader::CYCLES && Channel::SHARED) stage.empty().arrive(this->peers);
    else if constexpr (Reader::CYCLES) stage.empty().arrive();
  }
  // Lets a later buffer reuse the memory.
  INLINE void finish(const Pipe& pipe) const { Channel::release_memory(pipe); }
};

// A buffer that a role keeps to itself.
template <class R, class B> struct Keeper {
  static_assert(R::is_among(B::Channel::KEEPS), "the pipeline does not have this role keep this buffer");

  INLINE explicit Keeper(const Pipe& pipe) { detail::acquire_memory<typename B::Channel>(pipe); }
  INLINE u32 offset() const { return B::OFFSET; }
  template <class T> INLINE T* data() const { return &shared_at<T>(B::OFFSET); }
  INLINE void finish(const Pipe& pipe) const { B::Channel::release_memory(pipe); }
};

// Ping-pong's order barrier. A team takes it before a tile, and passes it on after its last use of any channel there.
// That also keeps it from waiting on a stage two phases early, which parity cannot tell. A lone team skips it.
template <class R> class Turn {
  int team = R::team();
  u32 parity = team == 0, tile = team;

 public:
  INLINE void take() {
    if constexpr (R::TEAMS > 1) R::OrderBarriers::at(team, tile).wait(parity);
  }
  INLINE void pass() {
    if constexpr (R::TEAMS > 1) R::OrderBarriers::at((team + 1) % R::TEAMS, tile).arrive();
    parity ^= 1, tile += R::TEAMS;
  }
};
