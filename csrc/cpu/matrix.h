// Reads and writes one image's rows, whatever their type and strides.
//
// The kernels work on tiles: as many rows as a vector has lanes, held as one vector per column. Sums and maxima over a
// row are then plain vector operations, and every layout gives the same bits.
#pragma once

#include "core/box.h"
#include "core/targets.h"
#include "cpu/memory.h"
#include "cpu/simd.h"

namespace ssd::SSD_ISA {

// A tile must have room for this many columns, even if the matrix has fewer.
constexpr int kLeastTileColumns = 8;

// Four vectors of consecutive 4-value rows become a vector per column, and back.
template <class T>
SSD_SHARED Box<Vec<T>> unzip_rows(Vec<T> a, Vec<T> b, Vec<T> c, Vec<T> d) {
  const Vec<T> x_ab = shuffle<Unzip<0>>(a, b), y_ab = shuffle<Unzip<1>>(a, b);
  const Vec<T> x_cd = shuffle<Unzip<0>>(c, d), y_cd = shuffle<Unzip<1>>(c, d);
  return {shuffle<Unzip<0>>(x_ab, x_cd), shuffle<Unzip<0>>(y_ab, y_cd), shuffle<Unzip<1>>(x_ab, x_cd),
          shuffle<Unzip<1>>(y_ab, y_cd)};
}

template <class T>
SSD_SHARED Box<Vec<T>> load_boxes(const Box<T>* rows) {
  const T* values = reinterpret_cast<const T*>(rows);
  constexpr int kStep = kLanes<T>;
  return unzip_rows<T>(load(values), load(values + kStep), load(values + 2 * kStep), load(values + 3 * kStep));
}

template <class T>
SSD_SHARED void store_boxes(Box<T>* rows, const Box<Vec<T>>& boxes) {
  const Vec<T> x_ab = shuffle<Zip<0>>(boxes.x1, boxes.x2), y_ab = shuffle<Zip<0>>(boxes.y1, boxes.y2);
  const Vec<T> x_cd = shuffle<Zip<1>>(boxes.x1, boxes.x2), y_cd = shuffle<Zip<1>>(boxes.y1, boxes.y2);
  T* values = reinterpret_cast<T*>(rows);
  store(values, shuffle<Zip<0>>(x_ab, y_ab));
  store(values + kLanes<T>, shuffle<Zip<1>>(x_ab, y_ab));
  store(values + 2 * kLanes<T>, shuffle<Zip<0>>(x_cd, y_cd));
  store(values + 3 * kLanes<T>, shuffle<Zip<1>>(x_cd, y_cd));
}

template <class V>
SSD_SHARED Offsets<V> as_offsets(const Box<V>& values) {
  return {values.x1, values.y1, values.x2, values.y2};
}

template <class V>
SSD_SHARED Box<V> as_box(const Offsets<V>& values) {
  return {values.x, values.y, values.w, values.h};
}

// Ignores NaN, and is -infinity over no columns.
template <class V>
SSD_SHARED V largest(const V* tile, int64_t begin, int64_t end) {
  V even = splat(-kInfinity<Lane<V>>), odd = even;
  for (; begin + 1 < end; begin += 2) even = max(tile[begin], even), odd = max(tile[begin + 1], odd);
  return max(begin < end ? max(tile[begin], even) : even, odd);
}

// T is the type to compute in.
template <class T>
class Matrix {
 public:
  using V = Vec<T>;

  Matrix(const View& view, int64_t image)
      : Matrix(view, view.offset(image, 0, 0), view.size[1], view.size[2], view.stride[1], view.stride[2]) {}

  Matrix(const Box<T>* boxes, int64_t count)
      : Matrix(View{const_cast<Box<T>*>(boxes), kNative, {}, {}}, 0, count, 4, 4, 1) {}

  Matrix(const T* column, int64_t count) : Matrix(View{const_cast<T*>(column), kNative, {}, {}}, 0, count, 1, 1, 1) {}

  // A row of a [B, N] or [N] view, as a matrix of one column.
  static Matrix column(const View& view, int64_t image) {
    return {view, view.offset(0, image, 0), view.size[2], 1, view.stride[2], 1};
  }

  static Matrix ground_truth(const Targets& targets, int64_t image) {
    if (!targets.starts) return {targets.boxes, image};
    const View& view = targets.boxes;
    const int64_t first = targets.starts[image], count = targets.starts[image + 1] - first;
    return {view, view.offset(0, first, 0), count, 4, view.stride[1], view.stride[2]};
  }

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }

  bool is_column_major() const { return row_stride_ == 1; }

  T at(int64_t row, int64_t column) const;

  // The tile that starts at row `first`. Lanes past the end repeat the last row.
  void load_tile(int64_t first, V* tile) const;
  // The tile of any rows, one for each lane.
  void gather_tile(const int32_t* rows, V* tile) const;
  // largest(tile, begin, columns) of `count` tiles from row `first` on, sooner than by loading them. `tile` is scratch.
  void row_maxima(int64_t first, int64_t count, int64_t begin, V* maxima, V* tile) const;
  // Writes the first `count` lanes of a tile to those rows.
  void scatter_tile(const int32_t* rows, int count, const V* tile) const;
  // For rows that lie densely in memory, in either order.
  void fill(T value, bool outgrows_cache, int threads) const;

  // A later tile than the one at `first`, a piece for each column.
  SSD_SHARED Lookahead after(int64_t first) const {
    const int64_t size = element_size(dtype_), tile_bytes = kLanes<T> * row_stride_ * size;
    const uintptr_t start = reinterpret_cast<uintptr_t>(data_) + first * row_stride_ * size;
    if (row_stride_ == 1) return {start + 128, column_stride_ * size};
    return {start + max<int64_t>(tile_bytes, kLookaheadBytes), kLanes<T> * size};
  }

  // Starts fetching a row that is about to be gathered.
  SSD_SHARED void prefetch(int64_t row) const {
    const int64_t size = element_size(dtype_), per_piece = column_stride_ == 1 ? 64 / size : 1;
    const Lookahead pieces = {reinterpret_cast<uintptr_t>(data_) + row * row_stride_ * size, column_stride_ * size};
    if (columns_ > 32 * per_piece) return;  // it would be evicted first, or the hardware finds it
    for (int64_t column = 0; column < columns_ - 1; column += per_piece) pieces.fetch(column);
    pieces.fetch(columns_ - 1);
  }

  Matrix first_column() const {
    Matrix column = *this;
    column.columns_ = 1;
    return column;
  }

  // For a matrix of one column.
  SSD_SHARED V load_column(int64_t first) const {
    if (is_native_ && row_stride_ == 1 && first + kLanes<T> <= rows_) return load(native() + first);
    V tile[kLeastTileColumns];
    load_tile(first, tile);
    return tile[0];
  }

  SSD_SHARED Box<T> box(int64_t row) const {
    if (is_native_ && column_stride_ == 1) return load_as<Box<T>>(native() + row * row_stride_);
    return {at(row, 0), at(row, 1), at(row, 2), at(row, 3)};
  }

  SSD_SHARED Box<V> boxes(int64_t first) const {
    if (holds_plain_boxes(first)) return load_boxes(reinterpret_cast<const Box<T>*>(native()) + first);
    V tile[kLeastTileColumns];
    load_tile(first, tile);
    return {tile[0], tile[1], tile[2], tile[3]};
  }

  SSD_SHARED Box<V> gather_boxes(const int32_t* rows) const {
    V tile[kLeastTileColumns];
    gather_tile(rows, tile);
    return {tile[0], tile[1], tile[2], tile[3]};
  }

  SSD_SHARED void set_boxes(int64_t first, const Box<V>& boxes) const {
    if (holds_plain_boxes(first)) return store_boxes(reinterpret_cast<Box<T>*>(native()) + first, boxes);
    const V tile[] = {boxes.x1, boxes.y1, boxes.x2, boxes.y2};
    int32_t rows[kLanes<T>];
    for (int lane = 0; lane < kLanes<T>; ++lane) rows[lane] = first + lane;
    scatter_tile(rows, min<int64_t>(kLanes<T>, rows_ - first), tile);
  }

 private:
  static constexpr Dtype kNative = sizeof(T) == 4 ? Dtype::float32 : Dtype::float64;

  Matrix(const View& view, int64_t offset, int64_t rows, int64_t columns, int64_t row_stride, int64_t column_stride)
      : data_(rows && columns ? view.as<char>() + offset * element_size(view.dtype) : nullptr),
        dtype_(view.dtype),
        is_native_(view.dtype == kNative),
        rows_(rows),
        columns_(columns),
        row_stride_(row_stride),
        column_stride_(column_stride) {}

  T* native() const { return reinterpret_cast<T*>(data_); }
  bool holds_plain_boxes(int64_t first) const {
    return is_native_ && row_stride_ == 4 && column_stride_ == 1 && first + kLanes<T> <= rows_;
  }

  template <class Stored>
  void load_stored(const Stored* data, int64_t first, V* tile) const;
  template <class Stored>
  void gather_stored(const Stored* data, const Stored* const* rows, V* tile) const;

  char* data_;
  Dtype dtype_;
  bool is_native_;
  int64_t rows_, columns_, row_stride_, column_stride_;
};

}  // namespace ssd::SSD_ISA
