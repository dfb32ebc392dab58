// The loop of every collective in which ranks read or write one another's memory. A rank exposes a part of its tensor
// to each reader: directly (zero-copy) if peers can address it, and otherwise through the staging buffer, a piece in
// each round. Each rank decides that for itself, and says which in the handshake.
#pragma once
#include "comm/kernels/block_comm.cuh"

constexpr int UNLIMITED = 0x7fffffff;

// The block's warps in a group for each peer, so that all the parts move at once. Warps that are left over get no work.
struct PeerWarps {
  static constexpr int EACH = WARPS / WORLD;
  int rank;
  ThreadGroup group;

  static INLINE PeerWarps of_thread() {
    const int warp = warp_index();
    return {min(warp / EACH, WORLD - 1),
            {warp < EACH * WORLD ? warp % EACH * LANES + lane_index() : IDLE, EACH * LANES}};
  }
  INLINE bool idle() const { return group.thread == IDLE; }

 private:
  static constexpr int IDLE = -1;
};

// The vectors [first, first + most) of every part.
struct Round {
  const Arguments& a;
  int first, most;
  int staged_at;  // where this rank's piece is in a staging buffer

  INLINE Span of(const Span& part) const { return part.piece(first, most); }
  INLINE Vector* from(int sender) const {
    Vector* const direct = reinterpret_cast<Vector*>(messages[sender].address);
    return direct ? direct + first : Workspace(a, sender).staging() + staged_at;
  }
};

struct Exchange {
  bool same_part = false;  // every reader gets the same part
  bool copy_in = true;     // readers read the parts
  bool copy_out = false;   // readers write them
  i64 bytes, expected;     // in a flag thread: for its message, and in the peer's
  float amax = 0;          // in a flag thread
};

// `part(reader)` is this block's span of what the reader gets. `work(round)` reads or writes the peers' pieces.
template <class Part, class Work> INLINE void exchange(BlockComm& comm, const Exchange& how, Part part, Work work) {
  const Arguments& a = comm.a;
  const PeerWarps warps = how.same_part ? PeerWarps{0, ThreadGroup::block()} : PeerWarps::of_thread();
  const Span mine = part(warps.rank);
  const int piece = how.same_part ? a.block_staging : a.block_staging / WORLD;
  Vector* const stage = comm.own.staging() + warps.rank * piece;
  const bool staging = !a.direct_at[0] && !warps.idle() && !comm.failed;
  if (staging && how.copy_in) warps.group.copy(mine.piece(0, piece), stage);

  FlagMessage message{a.call, how.bytes, nullptr, 0, how.amax};
  if (is_flag_thread()) {
    const Span exposed = part(flag_peer());
    message.address = a.direct_at[0] ? a.direct_at[flag_peer()] + exposed.start : nullptr;
    message.rounds = __reduce_max_sync(FLAG_LANES, static_cast<u32>(divide_up(exposed.vectors(), piece)));
  }
  if (!comm.handshake(message, how.expected, !a.direct_at[0])) return;

  u32 rounds = 1;
  bool direct = true, any_direct = false;
  UNROLL for (const FlagMessage& received : messages) {
    rounds = max(rounds, received.rounds);
    direct &= received.address != nullptr, any_direct |= received.address != nullptr;
  }
  Round round{a, 0, direct ? UNLIMITED : piece, how.same_part ? 0 : a.rank * piece};
  ROLLED while (true) {
    work(round);
    if (!comm.barrier()) return;
    if (staging && how.copy_out) warps.group.copy(stage, round.of(mine));
    if (direct || !--rounds) break;
    round.first += piece;
    if (staging && how.copy_in) warps.group.copy(round.of(mine), stage);
    if (!comm.barrier()) return;
  }
  // A peer that timed out has left its flag behind, but may have reused its tensor before this rank read it.
  if (any_direct) comm.failed |= as_volatile(comm.own.control().abort_flag) != 0;
}

// The same vector of every rank's piece.
struct PeerPointers {
  Vector* of[WORLD];

  INLINE explicit PeerPointers(const Round& round) {
    UNROLL for (int rank = 0; rank < WORLD; rank++) of[rank] = round.from(rank);
  }
  INLINE Vectors<WORLD> load(int index) const {
    Vectors<WORLD> terms;
    UNROLL for (int rank = 0; rank < WORLD; rank++) terms.of[rank] = load_relaxed(of[rank] + index);
    return terms;
  }
  INLINE void store(int index, Vector v) const {
    UNROLL for (Vector* to : of) store_relaxed(to + index, v);
  }
};
constexpr int PEER_BATCH = (IN_FLIGHT + WORLD - 1) / WORLD;
