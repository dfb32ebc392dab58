// Two blocks of a cluster, on different SMs, take turns through a mailbox each. One thread of each does the work.
#pragma once
#include "include/groups.cuh"

constexpr int MOST_POLLS = 1 << 22;  // a second or so

// ORDERED: posts release and waits acquire. Addresses are generic, so a mailbox may be in either kind of memory.
template <bool ORDERED> struct Mailboxes {
  int *mine, *theirs, *gave_up;

  INLINE void post(int turn) const {
    if (ORDERED) asm volatile("st.release.gpu.s32 [%0], %1;" ::"l"(theirs), "r"(turn) : "memory");
    else asm volatile("st.relaxed.gpu.s32 [%0], %1;" ::"l"(theirs), "r"(turn) : "memory");
  }
  INLINE bool await(int turn) const {
    ROLLED for (int polls = 0; polls < MOST_POLLS; polls++) {
      int seen;
      if (ORDERED) asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(seen) : "l"(mine) : "memory");
      else asm volatile("ld.relaxed.gpu.s32 %0, [%1];" : "=r"(seen) : "l"(mine) : "memory");
      if (seen == turn) return true;
    }
    *gave_up = 1;
    return false;
  }
};

// Each on a cache line of its own: the two blocks' mailboxes, and then the datum.
INLINE int* global_word(const Arguments& a, int index) { return a.lines + index * LINE_WORDS; }
INLINE int* datum(const Arguments& a) { return global_word(a, PAIR); }

INLINE int* cluster_word(int rank) {
  int* word;
  asm("mapa.u64 %0, %1, %2;" : "=l"(word) : "l"(&shared_at<int>(0)), "r"(rank));
  return word;
}

// No block may post before the other has emptied its mailbox, or exit while the other can still post.
template <class Body> INLINE void as_pair(const Arguments& a, int* mine, Body body) {
  __shared__ ClusterScratch scratch;
  const ThisCluster cluster(scratch);
  if (threadIdx.x == 0) *mine = *datum(a) = 0;
  cluster.sync();
  if (threadIdx.x == 0) body();
  cluster.sync();
}

// A round is a hand-off each way.
template <bool ORDERED> INLINE void take_turns(Mailboxes<ORDERED> mail, int rounds) {
  const bool leads = cluster_rank() == 0;
  ROLLED for (int turn = 1; turn <= rounds; turn++) {
    if (leads) mail.post(turn);
    if (!mail.await(turn)) return;
    if (!leads) mail.post(turn);
  }
}

INLINE void hand_offs(const Arguments& a) {
  const auto mailbox = [&](int rank) { return a.in_cluster ? cluster_word(rank) : global_word(a, rank); };
  int *mine = mailbox(cluster_rank()), *theirs = mailbox(cluster_rank() ^ 1);
  as_pair(a, mine, [&] {
    if (a.ordered) take_turns<true>({mine, theirs, a.gave_up}, a.rounds);
    else take_turns<false>({mine, theirs, a.gave_up}, a.rounds);
  });
}

// The writer always releases, so its datum is in L2 before its post is.
INLINE void write_data(const Arguments& a, Mailboxes<true> mail) {
  ROLLED for (int turn = 1; turn <= a.rounds; turn++) {
    *datum(a) = turn;
    mail.post(turn);
    if (!mail.await(turn)) return;
  }
}

// Each read leaves the datum in L1 for the next, unless it goes past L1.
template <bool ORDERED> INLINE void read_data(const Arguments& a, Mailboxes<ORDERED> mail) {
  int stale = 0;
  ROLLED for (int turn = 1; turn <= a.rounds && mail.await(turn); turn++) {
    int seen;
    if (a.past_l1) asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(seen) : "l"(datum(a)) : "memory");
    else asm volatile("ld.global.ca.s32 %0, [%1];" : "=r"(seen) : "l"(datum(a)) : "memory");
    stale += seen < turn;
    mail.post(turn);
  }
  *a.stale = stale;
}

INLINE void stale_reads(const Arguments& a) {
  int *mine = global_word(a, cluster_rank()), *theirs = global_word(a, cluster_rank() ^ 1);
  as_pair(a, mine, [&] {
    if (cluster_rank() == 0) write_data(a, {mine, theirs, a.gave_up});
    else if (a.ordered) read_data<true>(a, {mine, theirs, a.gave_up});
    else read_data<false>(a, {mine, theirs, a.gave_up});
  });
}
