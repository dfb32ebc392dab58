// Epilogue: each warp writes its results by itself, a box of 16 rows at a time, through its STAGES of shared memory.
#pragma once
#include "gemm/conv_epilogue.cuh"
#include "gemm/epilogue.cuh"

// COLUMN_MAJOR: a column of the result is contiguous, as in an NCHW image.
template <class C, class Output, bool READ_AHEAD, int BOX_COLUMNS, int STAGES, bool UNROLLED, bool COLUMN_MAJOR>
class StagedStore {
  using Boxes = OutputBoxes<C, Output, BOX_COLUMNS>;
  using Prefetch = EpiloguePrefetch<C>;
  static constexpr bool BY_TMA = PRESENT<decltype(Arguments::out_maps)>, GROUPED = C::Schedule::GROUPED;
  static constexpr bool CHANNELS = PRESENT<decltype(Arguments::channels)>;
  static constexpr bool RESIDUAL = PRESENT<decltype(Arguments::residual)>;  // which has a stage for every box
  static constexpr int PARTS = C::Tile::PARTS, VALUES = Boxes::VALUES, UNROLLING = UNROLLED ? Boxes::COUNT : 1;

  Keeper<Consumer, Staging> staging;
  ConvEpilogue<C, Boxes> conv{staging.offset() + Consumer::WARPS * STAGES * Boxes::BYTES};
  u32 stage = 0;

  INLINE u32 first_box() const { return staging.offset() + Consumer::warp() * STAGES * Boxes::BYTES; }

  // Registers cannot be indexed at run time. Branching to one of several runs of moves lets a long epilogue stay a
  // loop, which compiles several times faster and spares the instruction cache.
  static INLINE void pick(float (&picked)[PARTS][VALUES], const auto& acc, int box) {
    UNROLL for (int b = 0; b < Boxes::COUNT; b++) {
      if (b != box) continue;
      UNROLL for (int part = 0; part < PARTS; part++) UNROLL for (int i = 0; i < VALUES; i++)
        asm volatile("mov.f32 %0, %1;" : "=f"(picked[part][i])
                     : "f"(acc[b / Boxes::ACROSS][(part * Boxes::ACROSS + b % Boxes::ACROSS) * VALUES + i]));
    }
  }

  // By TMA where it can address the result and the box stays clear of the next expert's rows. Otherwise with
  // neighbouring lanes on neighbouring elements.
  static INLINE void flush(const auto& a, const WorkTile& tile, u32 box, Coord origin) {
    if constexpr (BY_TMA) fence_async_proxy();
    __syncwarp();
    if constexpr (BY_TMA) {
      if (!GROUPED || origin.row + WARP_ROWS <= tile.end) {
        if (elect_lane()) Box{a.out_maps[tile.segment], origin.column, origin.row}.store(shared_address(box));
        return;
      }
      wait_for_stores<0>();  // this box takes a stage but commits no store, so later waits would miscount
    }
    [[maybe_unused]] const Segment& segment = a.segments[tile.segment];
    if constexpr (COLUMN_MAJOR) {
      const int row = lane_index() % WARP_ROWS;
      const int columns = origin.row + row < tile.end ? min(BOX_COLUMNS, segment.width - origin.column) : 0;
      Output* const start = row_start(a.out, origin.row + row);
      _Pragma("unroll 4") for (int column = lane_index() / WARP_ROWS; column < columns; column += LANES / WARP_ROWS)
        *element(a.out, start, segment.column + origin.column + column) =
            shared_at<Output>(box + Boxes::offset(row, column));
    } else if constexpr (!BY_TMA || GROUPED) {
      _Pragma("unroll 2") for (int row = 0; row < min(WARP_ROWS, tile.end - origin.row); row++) {
        Output* const start = row_start(a.out, origin.row + row);
        UNROLL for (int first = 0; first < BOX_COLUMNS; first += LANES) {
          const int column = first + lane_index();
          if (column >= BOX_COLUMNS) break;
          const Output value = shared_at<Output>(box + Boxes::offset(row, column));
          if (origin.column + column < segment.width)
            *element(a.out, start, segment.column + origin.column + column) = value;
        }
      }
    }
  }

 public:
  // One box's.
  struct Inputs {
    EpilogueInputs<C, 2> patches[Boxes::PATCHES];

    INLINE void read(const Arguments& a, const WorkTile& tile, Coord origin) {
      const int row = origin.row + patch_row();
      UNROLL for (int i = 0; i < Boxes::PATCHES; i++)
        patches[i].read(a, tile, {row, row + PATCH_HALF}, origin.column + patch_column() + i * PATCH_COLUMNS);
    }
  };

  INLINE explicit StagedStore(const Pipe& pipe) : staging(pipe) {}

  // Before the mainloop.
  INLINE void prepare(const Arguments& a, const WorkTile& tile, Coord first, Inputs&) {
    Prefetch::biases(a, tile);
    const u32 boxes = first_box();
    if constexpr (RESIDUAL) conv.fetch_residual(a, boxes, first);
    if constexpr (CHANNELS) conv.prepare(a, tile);
  }
  // In it: late, so that the operands are still in L2 when read, and spread out, so that no burst holds up the loads.
  static INLINE void prefetch(const Arguments& a, const WorkTile& tile, Coord origin, int iteration) {
    constexpr int ROUNDS = 8, SLACK = 3, SPANS = Prefetch::SPANS, LANES_USED = WARP_ROWS * SPANS / ROUNDS;
    const u32 round = iteration - max(tile.k_tiles - ROUNDS - SLACK, 0), place = round * LANES_USED + lane_index();
    if (Program::OPERANDS && round < ROUNDS && lane_index() < LANES_USED)
      UNROLL for (int b = 0; b < C::Mma::BLOCKS; b++)
        Prefetch::span(a, tile, origin.row + b * MMA_ROWS + place / SPANS, place % SPANS);
  }
  // Under its last MMAs.
  static INLINE void read_ahead(const Arguments& a, const WorkTile& tile, Coord first, Inputs& inputs) {
    if (READ_AHEAD) inputs.read(a, tile, first);
  }
  // After it.
  static INLINE void wait() {
    if (RESIDUAL) wait_for_async_copies(), __syncwarp();
  }

  // With READ_AHEAD, `inputs` holds the first box's, and each next box's are in flight while this one is computed.
  INLINE void store(const Arguments& a, const auto& acc, const WorkTile& tile, Coord first, Inputs& inputs) {
#pragma unroll UNROLLING
    for (int box = 0; box < Boxes::COUNT; box++) {
      if (GROUPED && Boxes::origin(first, box).row >= tile.end) break;
      // Past the edge `read` keeps the last box's inputs live, in registers that FP8's widest tiles cannot spare.
      if (C::Mma::PROMOTED && !READ_AHEAD) inputs = {};
      if (!READ_AHEAD) inputs.read(a, tile, Boxes::origin(first, box));
      const Inputs current = inputs;
      if (READ_AHEAD && box + 1 < Boxes::COUNT) inputs.read(a, tile, Boxes::origin(first, box + 1));
      float picked[PARTS][VALUES], results[VALUES];
      // Uninitialised, ptxas keeps them live throughout, in registers that the scales and partial sums need.
      if (C::A::SCALED || CHANNELS) UNROLL for (auto& part : picked) UNROLL for (float& sum : part) sum = 0;
      pick(picked, acc, box);
      const u32 at = first_box() + (RESIDUAL ? box : stage) * Boxes::BYTES;
      if constexpr (CHANNELS) conv.apply(picked[0], box);
      if constexpr (RESIDUAL) conv.add_residual(a, picked[0], at);
      UNROLL for (int i = 0; i < VALUES; i++) {
        const auto sum = [&](int part) { return picked[part][i]; };
        results[i] = current.patches[i / PATCH_VALUES].result(a, i / 2 % 2, i % 2, sum);
      }

      stage = (stage + 1) % STAGES;
      if (BY_TMA && !RESIDUAL) wait_for_stores<STAGES - 1>();
      __syncwarp();
      Boxes::stage(at, results);
      flush(a, tile, at, Boxes::origin(first, box));
    }
  }
  static INLINE void finish() {
    if (BY_TMA) wait_for_stores<0>();
  }
};
