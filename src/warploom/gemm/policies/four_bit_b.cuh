// B: four bits, packed ahead of time as the registers of its MMAs (formats/ has the layout), in groups along K.
#pragma once
#include "gemm/policies/dequantised_b.cuh"

constexpr int NIBBLE = 4;

// The scales of a thread's two rows.
template <class Scale> struct TwoScales { using Type = Pack<Scale, 2>; };
template <> struct TwoScales<u8> { using Type = u16; };

// A strip is a warp's sixteen rows. A stage has each part's values, then each one's scales, and then any zero points.
// The sizes are those of FourBit in operand_b.py.
template <class C, int GROUP, class Scale, bool ZEROS> struct Strips : DenseB<C> {
  using Tile = C::Tile;
  using Strips::DenseB::DenseB;
  static constexpr bool WHOLE_BOXES = true;
  static constexpr int N = Tile::N, PARTS = Tile::PARTS, UNIT_BYTES = LANES * VECTOR_BYTES;  // a strip's K block
  static constexpr int MOST_UNITS = 4;  // across a box
  static constexpr int BOX_UNITS = Tile::K_BLOCKS < MOST_UNITS ? Tile::K_BLOCKS : MOST_UNITS;
  static constexpr int BOXES = Tile::K_BLOCKS / BOX_UNITS;
  static constexpr int BOX_BYTES = N / WARP_ROWS * BOX_UNITS * UNIT_BYTES;
  static constexpr int GROUPS = Tile::K < 2 * GROUP ? 2 : Tile::K / GROUP;
  static constexpr int SCALES_AT = BOXES * PARTS * BOX_BYTES, ZEROS_AT = SCALES_AT + PARTS * N * GROUPS * sizeof(Scale);

  enum Map { VALUES, SCALES, ZERO_POINTS };

  static INLINE int omitted_rows(int) { return 0; }
  static INLINE void each_box(const auto& load, int i, auto use) {
    const WorkTile& tile = load.tile;
    const int k_tile = tile.first_k_tile + i, strip = static_cast<u32>(tile.column) / WARP_ROWS;
    const int groups = static_cast<u32>(k_tile * Tile::K) / GROUP * WARP_ROWS;
    UNROLL for (int part = 0; part < PARTS; part++) {
      const auto& maps = load.a.weight_maps[tile.segment][part];
      UNROLL for (int box = 0; box < BOXES; box++) {
        const int words = (k_tile * BOXES + box) * (BOX_UNITS * UNIT_BYTES / sizeof(u64));
        use(C::Schedule::b_box(maps[VALUES], tile, words, strip), (box * PARTS + part) * BOX_BYTES);
      }
      use(C::Schedule::b_box(maps[SCALES], tile, groups, strip), SCALES_AT + part * N * GROUPS * sizeof(Scale));
      if constexpr (ZEROS)
        use(C::Schedule::b_box(maps[ZERO_POINTS], tile, groups, strip), ZEROS_AT + part * N * GROUPS);
    }
  }
};

template <class C, int GROUP, class Scale, bool ZEROS> struct FourBitB : DequantisedB<Strips<C, GROUP, Scale, ZEROS>> {
  using FourBitB::DequantisedB::DequantisedB;
  using S = Strips<C, GROUP, Scale, ZEROS>;
  static constexpr int K_BLOCK = C::Tile::K_BLOCK, BLOCK_GROUPS = GROUP < K_BLOCK ? K_BLOCK / GROUP : 1;
  static constexpr int GROUP_MMAS = GROUP / MMA_DEPTH;

  struct Group {
    TwoScales<Scale>::Type scales;
    u32 zeros;
  };
  struct Stored {
    u32 words[K_BLOCK_MMAS];  // in each, the nibbles i and i + 4 make register i
    Group groups[BLOCK_GROUPS];

    INLINE const Group& group(int k) const { return groups[k * MMA_DEPTH / GROUP]; }
  };

  INLINE void read(Stored& stored, const Iteration& now, int block, int k_block) const {
    const u32 stage = now.stage.offset<BTile>(), strip = this->warp_row() / WARP_ROWS + this->row_of(block) / WARP_ROWS;
    const u32 box = stage + k_block / S::BOX_UNITS * S::PARTS * S::BOX_BYTES;
    const u32 unit = box + (strip * S::BOX_UNITS + k_block % S::BOX_UNITS) * S::UNIT_BYTES;
    const uint4 words = shared_at<uint4>(unit + lane_index() * VECTOR_BYTES);
    stored.words[0] = words.x, stored.words[1] = words.y, stored.words[2] = words.z, stored.words[3] = words.w;
    if (k_block * K_BLOCK % GROUP) return;
    UNROLL for (int g = 0; g < BLOCK_GROUPS; g++) {
      const u32 index = (strip * S::GROUPS + k_block * K_BLOCK / GROUP + g) * WARP_ROWS + 2 * patch_row();
      Group& group = stored.groups[g];
      group.scales = shared_at<decltype(group.scales)>(stage + S::SCALES_AT + index * sizeof(Scale));
      if constexpr (ZEROS) group.zeros = shared_at<u16>(stage + S::ZEROS_AT + index);
    }
  }

  // A row's byte of the two in `bytes`, in each half of a register.
  static INLINE u32 spread_byte(u32 bytes, int row) {
    constexpr u32 FIRST_TWICE = 0x4040, SECOND_TWICE = 0x4141;
    return permute_bytes(bytes, 0, row ? SECOND_TWICE : FIRST_TWICE);
  }
};
