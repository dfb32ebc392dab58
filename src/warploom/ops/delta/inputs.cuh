// What comes before the delta rule: the causal convolution with its SiLU, the L2 norms of q and k, and the two gates.
#pragma once
#include "gemm/functions.cuh"
#include "ops/delta/batch.cuh"

constexpr int HISTORY = WIDTH - 1, LANE_CHANNELS = 4;
// The heads that go with a key head are its query, its key, and its GROUP values.
constexpr int QUERY = 0, KEY = 1, FIRST_VALUE = 2, PARTS = FIRST_VALUE + GROUP;
using Channels = Pack<Element, LANE_CHANNELS>;

// A lane's channels of one head, which a warp takes. Lanes past the head's end hold zeros.
struct Head {
  const Element *input, *weights;
  Element* history;  // in slot 0
  i64 token_stride;
  int channels;  // of all the heads
  bool real, normalised;

  static INLINE int column() { return lane_index() * LANE_CHANNELS; }

  INLINE Head(const Arguments& a, int key_head, int part) : normalised(part < FIRST_VALUE) {
    const int kind = min(part, FIRST_VALUE), member = part - kind;
    const int channel = (normalised ? key_head * KEY_DIM : (key_head * GROUP + member) * VALUE_DIM) + column();
    input = head_start(a.inputs[kind], 0, key_head, member) + column();
    weights = a.conv_weights[kind] + channel * WIDTH;
    history = a.conv_state + kind * a.key_heads * KEY_DIM + channel;
    token_stride = a.inputs[kind].token_stride;
    channels = a.key_heads * (KEY_COLUMNS + GROUP * VALUE_DIM);
    real = column() < (normalised ? KEY_DIM : VALUE_DIM);
  }

  INLINE Element* remembered(const Arguments& a, int slot, int row) const {
    return history + slot * a.conv_stride + row * channels;
  }
};

// A head's inputs at TOKENS positions from `position` on, and the HISTORY before them.
template <int TOKENS> struct Window {
  Channels rows[HISTORY + TOKENS], weights[WIDTH];

  INLINE Window(const Arguments& a, const Head& head, const Sequence& sequence, int position) {
    const auto load = [&](const Element* from, bool exists) {
      return head.real && exists ? *reinterpret_cast<const Channels*>(from) : Channels{};
    };
    const Element* input = head.input + (sequence.first + position - HISTORY) * head.token_stride;
    UNROLL for (int i = 0, at = position - HISTORY; i < HISTORY + TOKENS; i++, at++, input += head.token_stride) {
      const bool earlier = i < HISTORY && at < 0;
      rows[i] = load(earlier ? head.remembered(a, sequence.source, HISTORY + at) : input,
                     earlier ? sequence.source >= 0 : at < sequence.tokens);
    }
    UNROLL for (int i = 0; i < WIDTH; i++) weights[i] = load(head.weights + i * LANE_CHANNELS, true);
  }

  // For the sequence's next call, if it ends where the window does.
  INLINE void remember(const Arguments& a, const Head& head, int slot) const {
    UNROLL for (int i = 0; i < HISTORY; i++)
      if (head.real) *reinterpret_cast<Channels*>(head.remembered(a, slot, i)) = rows[TOKENS + i];
  }

  INLINE void convolve(const Head& head, float (&values)[TOKENS][LANE_CHANNELS]) const {
    constexpr float L2_EPS = 1e-6f;
    float squares[TOKENS] = {};
    UNROLL for (int token = 0; token < TOKENS; token++) UNROLL for (int c = 0; c < LANE_CHANNELS; c++) {
      float sum = 0;
      UNROLL for (int tap = 0, at = c * WIDTH; tap < WIDTH; tap++, at++)
        sum += weights[at / LANE_CHANNELS][at % LANE_CHANNELS] * rows[token + tap][c];
      values[token][c] = sum *= sigmoid(sum);
      squares[token] += sum * sum;
    }
    if (!head.normalised) return;
    UNROLL for (int token = 0; token < TOKENS; token++) {
      const float scale = rsqrtf(sum_over<LANES>(squares[token]) + L2_EPS);
      UNROLL for (float& value : values[token]) value *= scale;
    }
  }
};

struct alignas(8) Gates { float decay, beta; };
constexpr Gates NO_CHANGE{1, 0};

INLINE Gates find_gates(const Arguments& a, int token, int key_head, int member) {
  const int head = key_head * GROUP + member;
  const float step = widen(*head_start(a.a, token, key_head, member)) + widen(*row_start(a.dt_bias, head));
  const float softplus = maximum(step, 0) + log1pf(expf(-fabsf(step)));
  const float decay = expf(-expf(widen(*row_start(a.a_log, head))) * softplus);
  return {decay, sigmoid(widen(*head_start(a.b, token, key_head, member)))};
}
