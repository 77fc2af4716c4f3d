#include "cpu/matrix.h"

#include "cpu/half.h"
#include "cpu/parallel.h"

namespace ssd::SSD_ISA {
namespace {

using Words = Vec<uint32_t>;

// Sixteen bytes from every fourth row. Inserting from memory does the lane-crossing half of a transposition for free.
template <class Stored>
SSD_SHARED Vec<float> load_quads(const Stored* const* rows, int64_t column) {
  const auto quad = [&](int row) { return load_as<VectorOf<float, 16>::type>(rows[row] + column); };
#if defined(__AVX512F__)
  const __m512 low = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(4), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(low, quad(8), 2), quad(12), 3);
#elif defined(__AVX2__)
  return _mm256_insertf128_ps(_mm256_castps128_ps256(quad(0)), quad(4), 1);
#else
  return quad(0);
#endif
}

// Zip within each group of four lanes, kRun lanes at a time.
template <int kHalf, int kRun>
struct ZipQuads {
  static constexpr int source(int lane, int lanes) {
    const int place = lane % 4;
    return place / kRun % 2 * lanes + lane - place + 2 * kHalf + (kRun == 1 ? place / 2 : place % 2);
  }
};

// Finishes the transposition of sixteen bytes of each row, into four columns, or eight of a half type.
template <class Stored>
SSD_SHARED void store_transposed(Vec<float> a, Vec<float> b, Vec<float> c, Vec<float> d, int64_t column,
                                 Vec<float>* tile) {
  const Vec<float> ab_low = shuffle<ZipQuads<0, 1>>(a, b), ab_high = shuffle<ZipQuads<1, 1>>(a, b);
  const Vec<float> cd_low = shuffle<ZipQuads<0, 1>>(c, d), cd_high = shuffle<ZipQuads<1, 1>>(c, d);
  const Vec<float> words[] = {shuffle<ZipQuads<0, 2>>(ab_low, cd_low), shuffle<ZipQuads<1, 2>>(ab_low, cd_low),
                              shuffle<ZipQuads<0, 2>>(ab_high, cd_high), shuffle<ZipQuads<1, 2>>(ab_high, cd_high)};
  for (int word = 0; word < 4; ++word) {
    if constexpr (sizeof(Stored) == 4) {
      tile[column + word] = words[word];
    } else {
      tile[column + 2 * word] = (Vec<float>)Stored::widen((Words)words[word]);
      tile[column + 2 * word + 1] = (Vec<float>)Stored::widen((Words)words[word] >> 16);
    }
  }
}

template <class Stored>
SSD_SHARED void transpose_16_bytes(const Stored* const* rows, int64_t column, Vec<float>* tile) {
  store_transposed<Stored>(load_quads(rows, column), load_quads(rows + 1, column), load_quads(rows + 2, column),
                           load_quads(rows + 3, column), column, tile);
}

#ifdef __AVX512F__
// The first (0) or second (1) sixteen bytes of each 32, from a and b in turn.
template <int kHalf>
struct ZipQuadPairs {
  static constexpr int source(int lane, int lanes) {
    return lane / 4 % 2 * lanes + lane / 8 * 8 + 4 * kHalf + lane % 4;
  }
};

// Twice as much from as many loads, which are the scarce thing.
template <class Stored>
SSD_SHARED void transpose_32_bytes(const Stored* const* rows, int64_t column, Vec<float>* tile) {
  const auto eighth_rows = [&](int row) -> Vec<float> {
    const auto first = load_as<__m256>(rows[row] + column);
    return _mm512_insertf32x8(_mm512_castps256_ps512(first), load_as<__m256>(rows[row + 8] + column), 1);
  };
  Vec<float> low[4], high[4];
  for (int row = 0; row < 4; ++row) {
    const Vec<float> a = eighth_rows(row), b = eighth_rows(row + 4);
    low[row] = shuffle<ZipQuadPairs<0>>(a, b), high[row] = shuffle<ZipQuadPairs<1>>(a, b);
  }
  store_transposed<Stored>(low[0], low[1], low[2], low[3], column, tile);
  store_transposed<Stored>(high[0], high[1], high[2], high[3], column + 16 / sizeof(Stored), tile);
}
#endif

// Streaming stores skip reading each line before overwriting it, but leave nothing in the cache.
void write_zeros(char* begin, int64_t bytes, [[maybe_unused]] bool may_stream) {
  char* const end = begin + bytes;
#ifdef SSD_X86
  if (may_stream && bytes >= 4096) {
    const auto lead = -reinterpret_cast<uintptr_t>(begin) % 64;
    std::memset(begin, 0, lead);
    for (begin += lead; end - begin >= SSD_VECTOR_BYTES; begin += SSD_VECTOR_BYTES) {
      SSD_X86(stream_ps)(reinterpret_cast<float*>(begin), Vec<float>{});
    }
    _mm_sfence();
  }
#endif
  std::memset(begin, 0, end - begin);
}

// Lane i is the largest value in row i, from kRows long rows: a maximum along each row, then folded in pairs.
template <class T, int kRows, class Stored>
SSD_SHARED Vec<T> fold_rows(const Stored* row, int64_t stride, int64_t length) {
  if constexpr (kRows == 1) {
    const Lookahead next = {reinterpret_cast<uintptr_t>(row) + kLookaheadBytes, sizeof(Stored)};
    // The last vector overlaps the one before, which a maximum does not mind.
    Vec<T> top = max(load_vector<T>(row + length - kLanes<T>), splat(-kInfinity<T>));
    next.fetch(length);
    for (int64_t column = 0; column < length - kLanes<T>; column += kLanes<T>) {
      next.fetch(column), top = max(load_vector<T>(row + column), top);
    }
    return top;
  } else {
    const Vec<T> a = fold_rows<T, kRows / 2>(row, stride, length);
    const Vec<T> b = fold_rows<T, kRows / 2>(row + kRows / 2 * stride, stride, length);
    return max(shuffle<Unzip<0>>(a, b), shuffle<Unzip<1>>(a, b));
  }
}

// The same for `count` tiles of columns that each lie densely: a few columns at a time, so that there are few streams.
template <class T, class Stored>
void fold_columns(const Stored* start, int64_t stride, int64_t columns, int64_t count, Vec<T>* maxima) {
  constexpr int kStreams = 4;
  std::fill_n(maxima, count, splat(-kInfinity<T>));
  for (int64_t column = 0; column < columns; column += kStreams) {
    const Stored* streams[kStreams];
    for (int i = 0; i < kStreams; ++i) streams[i] = start + min(column + i, columns - 1) * stride;
    for (int64_t tile = 0; tile < count; ++tile) {
      Vec<T> top = maxima[tile];
      for (const Stored* stream : streams) {
        Lookahead{reinterpret_cast<uintptr_t>(stream + tile * kLanes<T>), stride * int64_t{sizeof(Stored)}}.fetch(
            kStreams);
        top = max(load_vector<T>(stream + tile * kLanes<T>), top);
      }
      maxima[tile] = top;
    }
  }
}

}  // namespace

template <class T>
void Matrix<T>::row_maxima(int64_t first, int64_t count, int64_t begin, V* maxima, V* tile) const {
  const int64_t whole = min(count, (rows_ - first) / kLanes<T>), columns = columns_ - begin;
  const int64_t row_stride = row_stride_, column_stride = column_stride_;
  const int64_t done = with_elements(dtype_, data_, [&](auto* data) -> int64_t {
    const auto* start = data + first * row_stride + begin * column_stride;
    if (row_stride == 1) {
      fold_columns<T>(start, column_stride, columns, whole, maxima);
    } else if (column_stride == 1 && columns >= kLanes<T>) {
      for (int64_t i = 0; i < whole; ++i) {
        maxima[i] = fold_rows<T, kLanes<T>>(start + i * kLanes<T> * row_stride, row_stride, columns);
      }
    } else {
      return 0;
    }
    return whole;
  });
  for (int64_t i = done; i < count; ++i) {
    load_tile(first + i * kLanes<T>, tile);
    const Lookahead next = after(first + i * kLanes<T>);
    for (int64_t column = 0; column < columns_; ++column) next.fetch(column);
    maxima[i] = largest(tile, begin, columns_);
  }
}

template <class T>
T Matrix<T>::at(int64_t row, int64_t column) const {
  return with_elements(dtype_, data_,
                       [&](auto* data) { return from_stored<T>(data[row * row_stride_ + column * column_stride_]); });
}

template <class T>
void Matrix<T>::load_tile(int64_t first, V* tile) const {
  with_elements(dtype_, data_, [&](auto* data) { load_stored(data, first, tile); });
}

template <class T>
void Matrix<T>::gather_tile(const int32_t* rows, V* tile) const {
  with_elements(dtype_, data_, [&](auto* data) {
    decltype(data) starts[kLanes<T>];
    for (int lane = 0; lane < kLanes<T>; ++lane) starts[lane] = data + rows[lane] * row_stride_;
    gather_stored(data, starts, tile);
  });
}

template <class T>
template <class Stored>
SSD_SHARED void Matrix<T>::load_stored(const Stored* data, int64_t first, V* tile) const {
  const Stored* start = data + first * row_stride_;
  const int64_t columns = columns_, last_lane = min<int64_t>(kLanes<T>, rows_ - first) - 1;
  const bool is_whole = last_lane == kLanes<T> - 1,
             is_dense = is_whole && column_stride_ == 1 && row_stride_ == columns;
  const auto flat = [&](int vector) { return load_vector<T>(start + vector * kLanes<T>); };
  if (is_whole && row_stride_ == 1) {
    for (int64_t column = 0, stride = column_stride_; column < columns; ++column) {
      tile[column] = load_vector<T>(start + column * stride);
    }
  } else if (is_whole && columns == 1) {
    V column = {};
    for (int lane = 0; lane < kLanes<T>; ++lane) column[lane] = from_stored<T>(start[lane * row_stride_]);
    tile[0] = column;
  } else if (is_dense && columns == 2) {
    tile[0] = shuffle<Unzip<0>>(flat(0), flat(1)), tile[1] = shuffle<Unzip<1>>(flat(0), flat(1));
  } else if (is_dense && columns == 4) {
    store(tile, unzip_rows<T>(flat(0), flat(1), flat(2), flat(3)));
  } else {
    const Stored* starts[kLanes<T>];
    for (int lane = 0; lane < kLanes<T>; ++lane) starts[lane] = start + min<int64_t>(lane, last_lane) * row_stride_;
    gather_stored(data, starts, tile);
  }
}

template <class T>
template <class Stored>
__attribute__((noinline)) void Matrix<T>::gather_stored(const Stored* data, const Stored* const* rows, V* tile) const {
  const int64_t columns = columns_;
  if constexpr (sizeof(T) == 4 && sizeof(Stored) <= 4) {
    constexpr int kStep = 16 / sizeof(Stored);
    bool fits = column_stride_ == 1;
    if (columns < kStep) {  // reading on into the next row is safe, except at the end
      const int64_t last_start = (rows_ - 1) * row_stride_ + columns - kStep;
      for (int lane = 0; lane < kLanes<T>; ++lane) fits &= rows[lane] - data <= last_start;
    }
    if (fits) {
      // The last step overlaps the one before.
      int64_t column = 0;
#ifdef __AVX512F__
      for (; columns >= 2 * kStep && column + kStep < columns; column += 2 * kStep) {
        transpose_32_bytes(rows, min(column, columns - 2 * kStep), tile);
      }
#endif
      for (; column < columns; column += kStep) {
        transpose_16_bytes(rows, max<int64_t>(min(column, columns - kStep), 0), tile);
      }
      return;
    }
  }
  T* values = reinterpret_cast<T*>(tile);
  for (int64_t column = 0, stride = column_stride_; column < columns; ++column) {
    for (int lane = 0; lane < kLanes<T>; ++lane) *values++ = from_stored<T>(rows[lane][column * stride]);
  }
}

template <class T>
void Matrix<T>::scatter_tile(const int32_t* rows, int count, const V* tile) const {
  with_elements(dtype_, data_, [&](auto* data) {
    using Stored = std::decay_t<decltype(*data)>;
    for (int lane = 0; lane < count; ++lane) {
      Stored* row = data + rows[lane] * row_stride_;
      for (int64_t column = 0; column < columns_; ++column) {
        row[column * column_stride_] = to_stored<Stored>(tile[column][lane]);
      }
    }
  });
}

template <class T>
void Matrix<T>::fill(T value, bool outgrows_cache, int threads) const {
  if (!data_) return;
  with_elements(dtype_, data_, [&](auto* data) {
    const auto stored = to_stored<std::decay_t<decltype(*data)>>(value);
    const int64_t count = rows_ * columns_;
    for_ranges(count, threads_for(count * 0.1, threads), [&](int64_t begin, int64_t end) {
      if (value == 0) {
        write_zeros(reinterpret_cast<char*>(data + begin), (end - begin) * sizeof stored, outgrows_cache);
      } else {
        std::fill(data + begin, data + end, stored);
      }
    });
  });
}

template class Matrix<float>;
template class Matrix<double>;

}  // namespace ssd::SSD_ISA
