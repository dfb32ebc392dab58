// What the GEMM's policies share. A is x, M x K, and B is the weight, N x K.
//
// A K tile is the part of K that one stage holds and one iteration of the mainloop multiplies. It is made of K blocks,
// in each of which a row of A is one line of LINE_BYTES.
#pragma once
#include "include/internal.cuh"
#include "include/view.cuh"

struct e4m3;

using StageWriter = Writer<Producer, BTile>;
using StageReader = Reader<Consumer, BTile>;
using EmptyStage = StageWriter::Stage;
using FullStage = StageReader::Stage;

struct Iteration {
  const FullStage& stage;
  int index, k_tile;
  bool accumulate;
};

struct Coord { int row, column; };
// In a tile: the origin of a warpgroup's results, a warp's index in its team, and the first row of that warp's results.
struct WarpPlace { Coord group; int warp, row; };

struct WorkTile {
  int row, segment;
  int column;                 // within the segment
  int first_k_tile, k_tiles;  // the block's split of K or, of a block-sparse B, of its stored tiles
  int end;                    // of the rows that may be stored
  int expert;
};

// TMA fills rows past a matrix's end with zeros several times more slowly than it copies, so no box overhangs there:
// a second map has the last box's height. The rows that stay stale reach only results that are never stored.
enum class Edge { WHOLE, LAST, OUTSIDE };       // the first two index a pair of maps
enum class Route { NONE, UNICAST, MULTICAST };  // of a box that the block loads

INLINE int overhang(int first, int rows, int end) { return min(max(first + rows - end, 0), rows); }

// Fast divmod, exact below 2^31. The division instruction would take hundreds of cycles between tiles.
INLINE int operator/(u32 n, const Divisor& d) { return u64{n} * static_cast<u32>(d.multiplier) >> d.shift; }
INLINE int operator%(u32 n, const Divisor& d) { return n - n / d * d.value; }

// A block's place in its cluster, which computes cluster_rows x cluster_columns neighbouring tiles (a unit) in `splits`
// parts of K. Blocks in a column of the unit share their tile of B by multicast, and blocks in a row their tile of A.
struct Block {
  const Grid& grid;
  int splits, sharers;  // sharers are the cluster's blocks with the same split of K
  int split, place, row_rank, column_rank;
  int first_unit, unit_stride;
  int first_k_tile, k_tiles;

  INLINE explicit Block(const Grid& g)
      : grid(g), splits(g.splits.value), sharers(g.sharers.value),
        split(blockIdx.x / g.sharers % g.splits), place(blockIdx.x % g.sharers),
        row_rank(place % g.cluster_rows), column_rank(place / g.cluster_rows),
        first_unit(blockIdx.x / g.sharers / g.splits), unit_stride(gridDim.x / g.sharers / g.splits),
        first_k_tile(g.k_tiles * split / g.splits), k_tiles(g.k_tiles * (split + 1) / g.splits - first_k_tile) {}

  INLINE int first_sharer() const { return split * sharers; }
  INLINE u16 b_receivers() const { return grid.column_pattern << (first_sharer() + place - row_rank); }
  INLINE u16 a_receivers() const { return grid.row_pattern << (first_sharer() + row_rank); }
};

constexpr int NORM_BARRIER = 1;  // the named barrier of a fused norm's warps

// The hooks of A's policy, with defaults that do nothing. Each consumer thread has an object.
struct OperandA {
  static constexpr bool BY_TMA = false, SCALED = false;
  static INLINE int origin(const Arguments&, int row) { return row; }  // of a block's boxes
  static INLINE int omitted_rows(int overhanging) { return 0; }        // of a stage, that TMA does not fill

  // By every warp but the producer's. Returns whether this one goes on to multiply.
  static INLINE bool prologue(const Arguments&, const Block&, const Pipe&) { return true; }
  INLINE void start(const Arguments&, const Block&, int unit) {}  // ahead of the epilogue of the tile before
  INLINE void receive(const FullStage&) {}
  static INLINE void prefetch_scales(const Arguments&, const WorkTile&) {}
  static INLINE float scale(const Arguments&, float sum, int row) { return sum; }
  INLINE bool reduce(auto& acc, auto over_splits) { return over_splits(acc); }  // split-K's reduction
  static INLINE void finish(const Pipe&) {}  // with its shared memory
};

// Scales are prefetched into L1, well ahead of their use.
constexpr int SECTOR_FLOATS = 8;
INLINE void prefetch_sector(const float* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
