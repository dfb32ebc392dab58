// A hash set of sites, by open addressing. A slot holds a site's number and not the site, so one 32-bit exchange
// claims it, and a match is settled by comparing all four coordinates.
#pragma once
#include "include/threads.cuh"

constexpr int AXES = 3, ABSENT = -1;

struct alignas(VECTOR_BYTES) Site {
  int batch, at[AXES];

  INLINE bool operator==(const Site& other) const {
    return ((batch ^ other.batch) | (at[0] ^ other.at[0]) | (at[1] ^ other.at[1]) | (at[2] ^ other.at[2])) == 0;
  }
};

INLINE Site* as_sites(int* words) { return reinterpret_cast<Site*>(words); }

INLINE u32 hash_of(const Site& site) {
  constexpr u64 GOLDEN = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio
  const auto stir = [](u64 bits) { return bits *= GOLDEN, (bits ^ bits >> 32) * GOLDEN; };
  const auto join = [](u32 high, u32 low) { return u64{high} << 32 | low; };
  return stir(stir(join(site.batch, site.at[0])) ^ join(site.at[1], site.at[2])) >> 32;
}

// A slot is zero while empty, and then one more than its number. Most stay empty, which keeps runs short.
template <class SiteOf> struct Table {
  int* slots;
  u32 size;
  SiteOf site_of;

  INLINE Table(int* slots, i64 size, SiteOf site_of) : slots(slots), size(size), site_of(site_of) {}

  // The number under which the site is held, or ABSENT once `visit` has met an empty slot.
  template <class Visit> INLINE int probe(const Site& site, Visit visit) const {
    u32 slot = __umulhi(hash_of(site), size);
    ROLLED for (u32 left = size; left; left--, slot = slot + 1 == size ? 0 : slot + 1) {
      const int number = visit(slots + slot) - 1;
      if (number == ABSENT || site_of(number) == site) return number;
    }
    return ABSENT;
  }

  INLINE int find(const Site& site) const {
    return probe(site, [](int* slot) { return *slot; });
  }

  // Whether the site is new. Of the threads that bring the same site, exactly one is told so.
  INLINE bool enter(const Site& site, int number) const {
    return probe(site, [number](int* slot) { return atomicCAS(slot, 0, number + 1); }) == ABSENT;
  }
};

// The input's sites, numbered by row.
INLINE auto input_table(const Arguments& a) {
  return Table(a.table, a.table_slots, [&a](int row) { return as_sites(a.sites)[row]; });
}

// The whole of a kernel: the grid shares out `count` items.
template <class Work> INLINE void for_each_item(i64 count, Work work) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  ROLLED for (i64 item = blockIdx.x * THREADS + threadIdx.x; item < count; item += gridDim.x * THREADS) work(item);
}
