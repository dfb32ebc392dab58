// Reading a tensor of any strides as a matrix. A view's type comes from runtime/arguments.py.
#pragma once
#include "include/types.cuh"

template <class View> INLINE auto row_start(const View& view, u32 row) {
  i64 offset = 0;
  UNROLL for (int axis = 0; axis < View::ROW_AXES; axis++) {
    const bool outermost = axis == View::ROW_AXES - 1;
    offset += (outermost ? row : row % view.row_sizes[axis]) * view.row_strides[axis];
    if (!outermost) row /= view.row_sizes[axis];
  }
  return view.data + offset;
}

template <class View, class T> INLINE T* element(const View& view, T* start, int column) {
  return start + (View::VECTORS ? column : View::COLUMNS_DIFFER ? column * view.column_stride : 0);
}

// N neighbours, from a column inside a row that is `width` long. Any past its end repeat its last.
template <int N, class View, class T> INLINE auto load(const View& view, T* start, int column, int width) {
  if constexpr (View::VECTORS && N > 1) {
    return *reinterpret_cast<const Pack<T, N>*>(start + column);
  } else {
    Pack<float, N> values;
    UNROLL for (int i = 0; i < N; i++)
      values.words[i] = __float_as_uint(widen(*element(view, start, i ? min(column + i, width - 1) : column)));
    return values;
  }
}

// Past the row's end this reads its last vector again, so that a batch of loads needs no branch.
template <class View, class T> INLINE auto load_vector(const View& view, T* start, int column, int width) {
  return load<VECTOR>(view, start, min(column, (width - 1) & -VECTOR), width);
}

template <int N, class View> using Loaded = decltype(load<N>(View{}, View{}.data, 0, 0));

// Only as far as L2, which is coherent: safe even while another kernel is writing there.
template <class View> INLINE void prefetch(const View& view, int row, int column) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(element(view, row_start(view, row), column)));
}
