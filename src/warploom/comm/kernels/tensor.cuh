// A tensor of any strides and alignment, seen as the bytes of its contiguous copy and moved a vector at a time.
#pragma once
#include "include/threads.cuh"

constexpr int WARPS = THREADS / LANES, IN_FLIGHT = 8;  // vectors that a thread loads before it uses the first
constexpr int SLICE_GRAIN = 128;  // bytes: ranks divide a block's span at whole cache lines

struct alignas(VECTOR_BYTES) Vector { u64 low, high; };
template <int N> struct Vectors { Vector of[N]; };

template <class To, class From> INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Past L1, which other SMs' and other GPUs' stores never reach.
INLINE Vector load_relaxed(const Vector* from) {
  Vector v;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(v.low), "=l"(v.high) : "l"(from) : "memory");
  return v;
}
INLINE void store_relaxed(Vector* to, Vector v) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(v.low), "l"(v.high) : "memory");
}

INLINE u64 divide_up(u64 count, u64 each) { return (count + each - 1) / each; }

// Whole elements, or bytes for the kernels that only move data.
template <int BYTES> struct Unsigned { using Type = u8; };
template <> struct Unsigned<2> { using Type = u16; };
template <> struct Unsigned<4> { using Type = u32; };
using Unit = Unsigned<sizeof(Element)>::Type;
constexpr int BYTE_BITS = 8;

struct Location {
  u8* address;
  i64 left;  // bytes that follow it without a gap
};

INLINE Location locate(const Tensor& tensor, i64 byte) {
  if (!tensor.axes) return {tensor.data + byte, VECTOR_BYTES};
  i64 index = byte / tensor.run;
  const i64 within = byte - index * tensor.run;
  u8* address = tensor.data + within;
  ROLLED for (int axis = 0; axis < tensor.axes; axis++) {
    const i64 outer = index / tensor.sizes[axis];
    address += (index - outer * tensor.sizes[axis]) * tensor.strides[axis];
    index = outer;
  }
  return {address, tensor.run - within};
}

INLINE bool is_aligned(const u8* address) { return reinterpret_cast<u64>(address) % VECTOR_BYTES == 0; }

// Gives `use` the address of a vector's elements, one by one, or else returns that of the whole vector.
template <class Use> INLINE Vector* whole_or_each(const Tensor& tensor, i64 byte, i64 end, Use use) {
  Location at = locate(tensor, byte);
  if (is_aligned(at.address) && min(at.left, end - byte) >= VECTOR_BYTES) return reinterpret_cast<Vector*>(at.address);
  ROLLED for (int done = 0; done < VECTOR_BYTES && byte + done < end; done += sizeof(Unit)) {
    if (!at.left) at = locate(tensor, byte + done);
    use(*reinterpret_cast<Unit*>(at.address), done / sizeof(u64), done % sizeof(u64) * BYTE_BITS);
    at.address += sizeof(Unit), at.left -= sizeof(Unit);
  }
  return nullptr;
}

// The slow ways to move a vector. Out of line, so that the kernels, which seldom need them, stay small.
__noinline__ Vector load_scattered(const Tensor& tensor, i64 byte, i64 end) {
  Vector v = {};
  const Vector* whole = whole_or_each(tensor, byte, end, [&](u64 unit, bool high, int shift) {
    v = {v.low | (high ? 0 : unit << shift), v.high | (high ? unit << shift : 0)};
  });
  return whole ? *whole : v;
}

__noinline__ void store_scattered(const Tensor& tensor, i64 byte, i64 end, Vector v) {
  const auto store = [&](Unit& unit, bool high, int shift) { unit = (high ? v.high : v.low) >> shift; };
  if (Vector* whole = whole_or_each(tensor, byte, end, store)) *whole = v;
}

// The index of a vector that is known to be whole, aligned and in a contiguous tensor.
struct Aligned {
  int index;
  INLINE operator int() const { return index; }
};

// So many vectors, of which the first `aligned` are Aligned in every tensor concerned.
struct Extent {
  int count, aligned;
  INLINE Extent operator&(Extent other) const { return {count, min(aligned, other.aligned)}; }
};

// Some of a tensor's bytes, as vectors. The last may be short, and reads as if zeros followed.
struct Span {
  const Tensor& tensor;
  i64 start, end;

  INLINE i64 bytes() const { return end - start; }
  INLINE int vectors() const { return (bytes() + VECTOR_BYTES - 1) / u64{VECTOR_BYTES}; }
  INLINE Extent extent() const {
    return {vectors(),
            !tensor.axes && is_aligned(tensor.data + start) ? static_cast<int>(bytes() / u64{VECTOR_BYTES}) : 0};
  }
  INLINE Span piece(i64 first, i64 most) const {
    const i64 from = min(end, start + first * VECTOR_BYTES);
    return {tensor, from, min(end, from + most * VECTOR_BYTES)};
  }
  // One of so many near-equal `parts`, each of whole grains.
  INLINE Span partition(int index, int parts, i64 grain) const {
    const u64 grains = divide_up(bytes(), grain);
    const auto boundary = [&](int at) { return min(end, start + static_cast<i64>(grains * at / parts) * grain); };
    return {tensor, boundary(index), boundary(index + 1)};
  }
  INLINE Span of(const Tensor& other) const { return {other, start, end}; }

  INLINE Vector* first() const { return reinterpret_cast<Vector*>(tensor.data + start); }
  INLINE Vector load(Aligned i) const { return load_relaxed(first() + i); }
  INLINE void store(Aligned i, Vector v) const { first()[i] = v; }
  INLINE Vector load(int i) const { return load_scattered(tensor, start + i64{i} * VECTOR_BYTES, end); }
  INLINE void store(int i, Vector v) const { store_scattered(tensor, start + i64{i} * VECTOR_BYTES, end, v); }
};

// Threads that work through a run of vectors together. A thread always takes the same indices.
struct ThreadGroup {
  int thread, threads;

  static INLINE ThreadGroup block() { return {static_cast<int>(threadIdx.x), THREADS}; }

  template <int BATCH, class Load, class Use> INLINE void each(int count, Load load, Use use) const {
    ROLLED for (int first = thread; first < count; first += BATCH * threads) {
      decltype(load(Aligned{})) loaded[BATCH] = {};
      UNROLL for (int b = 0; b < BATCH; b++)
        if (const Aligned i{first + b * threads}; i < count) loaded[b] = load(i);
      UNROLL for (int b = 0; b < BATCH; b++)
        if (const Aligned i{first + b * threads}; i < count) use(i, loaded[b]);
    }
  }
  template <int BATCH, class Load, class Use> INLINE void each(Extent extent, Load load, Use use) const {
    each<BATCH>(extent.aligned, load, use);
    if (extent.aligned == extent.count) return;
    const int done = (extent.aligned - thread + threads - 1) / threads;
    ROLLED for (int i = thread + done * threads; i < extent.count; i += threads) use(i, load(i));
  }
  INLINE void copy(const Span& from, Vector* to) const {
    each<IN_FLIGHT>(from.extent(), [&](auto i) { return from.load(i); }, [&](int i, Vector v) { to[i] = v; });
  }
  INLINE void copy(const Vector* from, const Span& to) const {
    const auto load = [&](int i) { return load_relaxed(from + i); };
    each<IN_FLIGHT>(to.extent(), load, [&](auto i, Vector v) { to.store(i, v); });
  }
};
