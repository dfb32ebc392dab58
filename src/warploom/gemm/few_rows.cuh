// Few rows: the weight's bandwidth is all that counts. The weight takes wgmma's 64-row side and x the narrow one, and a
// block needs under half an SM, so that the next kernel can move in and start fetching before this one ends.
#include "gemm/epilogue.cuh"
#include "gemm/split.cuh"
#if RESIDENT_X
#include "gemm/normaliser.cuh"
#elif SCALED_X
#include "gemm/scaler.cuh"
#endif

// A thread's accumulators are the transpose of its results.
constexpr int PART_BLOCKS = MMA_BLOCKS / PARTS;
constexpr int BLOCK_PAIRS = BLOCK_VALUES / 2;  // a pair is two neighbouring rows of one column

template <class Use> INLINE void each_pair(const Tile& tile, Use use) {
  const int first_column = tile.column + Math::warp() * WARP_ROWS + patch_row();
  UNROLL for (int b = 0; b < PART_BLOCKS; b++) UNROLL for (int pair = 0; pair < BLOCK_PAIRS; pair++)
    use(b, pair, pair / 2 * PATCH_COLUMNS + patch_column(), first_column + b * MMA_ROWS + pair % 2 * PATCH_HALF);
}

template <class Rows, class Finish>
INLINE void multiply_tiles(const Arguments& a, const Block& block, const Pipe& pipe, Rows x, Finish finish_x) {
  Accumulators sums = {};  // left unset, CUDA 12 serialises the wgmmas
  RingReader ring(pipe);
  wait_for_previous_kernel();
  ROLLED for (int unit = block.first_unit; unit < block.units; unit += block.unit_stride) {
    const Tile tile = block.locate(a, unit);
    const Segment& segment = a.segments[tile.segment];
    Inputs<1> inputs[PART_BLOCKS][BLOCK_PAIRS];
    const auto read = [&](int b, int pair, int row, int column) {
      inputs[b][pair].read(a, segment, {row, row + 1}, column);
    };
    if (READ_AHEAD) {
      each_pair(tile, read);
    } else {
      ROLLED for (int place = threadIdx.x; place < a.rows * SPANS; place += Math::WARPS * LANES)
        prefetch_span(a, tile, place / SPANS, place % SPANS);
      prefetch_biases(a, tile);
    }
    multiply(sums, ring, block, RingWeight{}, x, [](int) {}, [] {});
    const auto finish_reading = [&] { ring.finish(pipe), finish_x(); };
    if constexpr (SCALED_X) {
      if (!x.total(sums, block, pipe, finish_reading)) break;
    } else if (!sum_splits(sums, block, pipe, finish_reading)) {
      break;
    }
    if (!READ_AHEAD) each_pair(tile, read);
    each_pair(tile, [&](int b, int pair, int row, int column) {
      UNROLL for (int i = 0; i < 2; i++) {
        const auto product = [&](int part) { return sums[part * PART_BLOCKS + b][2 * pair + i]; };
        const float result = inputs[b][pair].result(a, i, 0, product);
        if (row + i < a.rows && column < segment.width)
          *element(a.out, row_start(a.out, row + i), segment.column + column) = narrow<Output>(result);
      }
    });
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void gemm_few_rows(const __grid_constant__ Arguments a) {
  const Block block(a.schedule);
  const Pipe pipe = start_block(block);
  if (Loader::is_mine()) return load_tiles(a, block, pipe);
#if RESIDENT_X
  normalise_x(a, block);
  if (Helpers::is_mine()) return Writer<Helpers, X>(pipe).acquire().publish();
  Writer<Math, X>(pipe).acquire().publish();
  Reader<Math, X> x(pipe);
  x.wait();
  multiply_tiles(a, block, pipe, ResidentX(a), [&] { x.finish(pipe); });
#elif SCALED_X
  prefetch_gains(a);
  multiply_tiles(a, block, pipe, ScaledX(a, pipe), [&] { Keeper<Math, Squares>(pipe).finish(pipe); });
#else
  multiply_tiles(a, block, pipe, RingX{}, [] {});
#endif
}
