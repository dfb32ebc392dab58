// A rank's workspace, which every peer can address. workspace.py lays it out and fills it.
#pragma once
#include "comm/kernels/tensor.cuh"

// What the flag messages and the Lamport buffers hold between calls. No sender ever stores a word with these bits.
constexpr u64 SENTINEL = ~0ull;

INLINE bool has_arrived(Vector v) { return v.low != SENTINEL && v.high != SENTINEL; }
INLINE void clear(Vector* slot) { store_relaxed(slot, {SENTINEL, SENTINEL}); }

// What each block tells the same block of every peer, in every call. As in NCCL's LL protocol, it is its own flag.
struct alignas(VECTOR_BYTES) FlagMessage {
  i64 call, bytes;  // all that the ranks must agree on
  u8* address;      // of the sender's tensor in the reader's address space, or null if the sender stages it
  u32 rounds;       // that the sender's span takes through the staging buffer
  float amax;       // the largest finite magnitude in the sender's tensors
};

// A block's flags only ever rise, and at 64 bits never wrap. Each has one writer.
struct alignas(128) Flags {
  u64 epoch;                // this block's own count of barriers and ring sends, which is the same on every rank
  u64 filled, freed;        // the ring FIFO's tail and head, from the previous and the next rank
  u64 arrived[MAX_RANKS];   // twice each rank's epoch at its last barrier, plus one if it has seen an overflow
};

struct Control {
  Flags flags[MAX_BLOCKS];
  u64 calls;       // so far. Its parity chooses the half of each double buffer.
  u64 abort_flag;  // a fault, which is never cleared
  u32 exits;       // counts the blocks that have finished this call
  u32 busy;
  float block_amax[MAX_BLOCKS];
};
static_assert(sizeof(Control) <= MESSAGES_AT && sizeof(FlagMessage) == MESSAGE_BYTES && sizeof(Flags) == FLAGS_BYTES);

struct Workspace {
  const Arguments& a;
  u8* base;

  INLINE Workspace(const Arguments& a, int rank) : a(a), base(a.workspaces[rank]) {}
  INLINE Control& control() const { return *reinterpret_cast<Control*>(base); }
  INLINE Flags& flags() const { return control().flags[blockIdx.x]; }
  INLINE Vector* message_slot(int half, int sender) const {
    FlagMessage* messages = reinterpret_cast<FlagMessage*>(base + MESSAGES_AT);
    return reinterpret_cast<Vector*>(messages + (half * MAX_BLOCKS + blockIdx.x) * MAX_RANKS + sender);
  }
  // The launch divides the Lamport buffers and the staging buffer among its blocks.
  INLINE Vector* lamport(int half, int sender) const {
    Vector* const all = reinterpret_cast<Vector*>(base + LAMPORT_AT);
    return all + ((half * WORLD + sender) * a.lamport_vectors + blockIdx.x * a.block_lamport);
  }
  INLINE i64 staging_offset() const { return a.staging_at + i64{VECTOR_BYTES} * blockIdx.x * a.block_staging; }
  INLINE Vector* staging() const { return reinterpret_cast<Vector*>(base + staging_offset()); }
};
