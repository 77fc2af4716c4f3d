#include "cpu/matrix.h"

#include "cpu/half.h"
#include "cpu/parallel.h"

namespace ssd::SSD_ISA {
namespace {

using Words = Vec<uint32_t>;

// Calls use(pointer), typed as the values are stored.
template <class Use>
SSD_SHARED auto with_stored(Dtype dtype, char* data, Use&& use) {
  if (dtype == Dtype::float32) return use(reinterpret_cast<float*>(data));
  if (dtype == Dtype::bfloat16) return use(reinterpret_cast<Bfloat16*>(data));
  if (dtype == Dtype::float16) return use(reinterpret_cast<Float16*>(data));
  return use(reinterpret_cast<double*>(data));
}

template <class T, class Stored>
SSD_SHARED Vec<T> load_converted(const Stored* source) {
  if constexpr (std::is_same_v<T, Stored>) {
    return load(source);
  } else if constexpr (sizeof(T) == 4 && sizeof(Stored) == 2) {
#ifdef __AVX512F__
    const auto words = (Words)_mm512_cvtepu16_epi32(load_as<__m256i>(source));
#else
    using Halves = VectorOf<uint16_t, SSD_VECTOR_BYTES / 2>::type;
    const Words words = __builtin_convertvector(load_as<Halves>(source), Words);
#endif
    return (Vec<float>)Stored::widen(words);
  } else {
    Vec<T> vector;
    for (int lane = 0; lane < kLanes<T>; ++lane) vector[lane] = from_stored<T>(source[lane]);
    return vector;
  }
}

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

// Transposes sixteen bytes of each row into four columns, or eight of a half type.
template <class Stored>
SSD_SHARED void transpose_quads(const Stored* const* rows, int64_t column, Vec<float>* tile) {
  const Vec<float> a = load_quads(rows, column), b = load_quads(rows + 1, column);
  const Vec<float> c = load_quads(rows + 2, column), d = load_quads(rows + 3, column);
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

// Through an integer, because the address may lie past the tensor.
SSD_SHARED void prefetch(const void* base, int64_t bytes_on) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes_on));
}

}  // namespace

template <class T>
T Matrix<T>::at(int64_t row, int64_t column) const {
  return with_stored(dtype_, data_,
                     [&](auto* data) { return from_stored<T>(data[row * row_stride_ + column * column_stride_]); });
}

template <class T>
void Matrix<T>::load_tile(int64_t first, V* tile) const {
  with_stored(dtype_, data_, [&](auto* data) { load_stored(data, first, tile); });
}

template <class T>
void Matrix<T>::gather_tile(const int32_t* rows, V* tile) const {
  with_stored(dtype_, data_, [&](auto* data) {
    decltype(data) starts[kLanes<T>];
    for (int lane = 0; lane < kLanes<T>; ++lane) starts[lane] = data + rows[lane] * row_stride_;
    gather_stored(data, starts, decltype(&std::as_const(*data)){}, tile);
  });
}

template <class T>
template <class Stored>
SSD_SHARED void Matrix<T>::load_stored(const Stored* data, int64_t first, V* tile) const {
  const Stored* start = data + first * row_stride_;
  const int64_t columns = columns_, last_lane = min<int64_t>(kLanes<T>, rows_ - first) - 1;
  const bool is_whole = last_lane == kLanes<T> - 1,
             is_dense = is_whole && column_stride_ == 1 && row_stride_ == columns;
  const auto flat = [&](int vector) { return load_converted<T>(start + vector * kLanes<T>); };
  if (is_whole && row_stride_ == 1) {
    for (int64_t column = 0, stride = column_stride_; column < columns; ++column) {
      prefetch(start + column * stride, 128);  // more streams than the hardware follows
      tile[column] = load_converted<T>(start + column * stride);
    }
  } else if (is_dense && columns == 2) {
    tile[0] = shuffle<Unzip<0>>(flat(0), flat(1)), tile[1] = shuffle<Unzip<1>>(flat(0), flat(1));
  } else if (is_dense && columns == 4) {
    store(tile, unzip_rows<T>(flat(0), flat(1), flat(2), flat(3)));
  } else {
    const Stored* starts[kLanes<T>];
    for (int lane = 0; lane < kLanes<T>; ++lane) starts[lane] = start + min<int64_t>(lane, last_lane) * row_stride_;
    gather_stored(data, starts, start, tile);
  }
}

// `ahead` is the tile's start if the rows after it will be read next, else null.
template <class T>
template <class Stored>
__attribute__((noinline)) void Matrix<T>::gather_stored(const Stored* data, const Stored* const* rows,
                                                        const Stored* ahead, V* tile) const {
  const int64_t columns = columns_;
  if constexpr (sizeof(T) == 4 && sizeof(Stored) <= 4) {
    constexpr int kStep = 16 / sizeof(Stored);
    bool fits = column_stride_ == 1;
    if (columns < kStep) {  // reading on into the next row is safe, except at the end
      const int64_t last_start = (rows_ - 1) * row_stride_ + columns - kStep;
      for (int lane = 0; lane < kLanes<T>; ++lane) fits &= rows[lane] - data <= last_start;
    }
    if (fits) {
      const int64_t distance = max<int64_t>(kLanes<T> * row_stride_ * sizeof(Stored), 4096);
      for (int64_t column = 0; column < columns; column += kStep) {
        for (int line = 0; ahead && line < kLanes<T> * 16; line += 64) {
          prefetch(ahead, distance + column * kLanes<T> * sizeof(Stored) + line);
        }
        transpose_quads(rows, max<int64_t>(min(column, columns - kStep), 0), tile);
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
  with_stored(dtype_, data_, [&](auto* data) {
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
void Matrix<T>::fill(T value, int threads) const {
  if (!data_) return;
  with_stored(dtype_, data_, [&](auto* data) {
    const auto stored = to_stored<std::decay_t<decltype(*data)>>(value);
    const int64_t count = rows_ * columns_;
    for_ranges(count, threads_for(count * 0.1, threads), [&](int64_t begin, int64_t end) {
      if (value == 0) {
        std::memset(data + begin, 0, (end - begin) * sizeof stored);
      } else {
        std::fill(data + begin, data + end, stored);
      }
    });
  });
}

template class Matrix<float>;
template class Matrix<double>;

}  // namespace ssd::SSD_ISA
