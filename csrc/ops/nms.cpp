// Sorts by score, numbers the groups, and leaves the rest to `suppress`.
#include "ops/nms.h"

#include "cpu/matrix.h"
#include "cpu/memory.h"
#include "cpu/ops.h"
#include "cpu/sort.h"
#include "cpu/suppress.h"

namespace ssd::SSD_ISA {
namespace {

// Numbers the ids from 0, equal ids alike, and returns a bound on the numbers.
int32_t number_groups(const View& ids, int32_t* numbers) {
  const int64_t count = ids.size[2], stride = ids.stride[2];
  const int64_t* values = ids.as<int64_t>();
  uint64_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    numbers[i] = static_cast<int32_t>(values[i * stride]);
    largest = max<uint64_t>(largest, values[i * stride]);
  }
  if (largest < static_cast<uint64_t>(count) + 128) return largest + 1;

  // Open addressing in a table that is at most half full. A slot holds 1 + the first box with its id.
  const int bits = 65 - __builtin_clzll(count);
  Buffer<int32_t> table;
  table.zeros(int64_t{1} << bits);
  int32_t group_count = 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t id = values[i * stride];
    uint64_t slot = (id ^ id >> 32) * 0x9e3779b97f4a7c15u >> (64 - bits);
    while (table[slot] && values[(table[slot] - 1) * stride] != values[i * stride])
      slot = (slot + 1) & ((1u << bits) - 1);
    if (!table[slot]) table[slot] = i + 1, numbers[i] = group_count++;
    numbers[i] = numbers[table[slot] - 1];
  }
  return group_count;
}

template <class T>
int64_t nms_in(const NmsArgs& args, int threads) {
  const Matrix<T> boxes(args.boxes, 0), scores = Matrix<T>::column(args.scores, 0);
  const int64_t total = boxes.rows();
  if (total == 0) return 0;
  StackBuffer<Key<T>> keys(total);
  Key<T>* end = keys;
  for (int32_t first = 0; first < total; first += kLanes<T>) {
    const Vec<T> values = scores.load_column(first);
    const Lanes numbers = lanes_of(values == values) & first_lanes<T>(total - first);
    end = append_keys(end, rank_of<T>(values), lane_numbers<Int<T>>() + first, numbers);
  }
  const int32_t count = end - keys;
  sort_keys(keys, count);

  StackBuffer<Box<T>> sorted(count);
  for (int32_t i = 0; i < count; ++i) sorted[i] = boxes.box(id_of(keys[i]));
  std::fill_n(sorted + count, kLanes<T>, Box<T>{});
  StackBuffer<int32_t> groups;
  int32_t group_count = 1;
  if (args.groups.data) {
    int32_t* unsorted = groups.reserve(2 * total) + total;
    group_count = number_groups(args.groups, unsorted);
    for (int32_t i = 0; i < count; ++i) groups[i] = unsorted[id_of(keys[i])];
  }
  StackBuffer<uint8_t> keep(count);
  suppress<T>(sorted, groups, group_count, count, args.iou_threshold, threads, keep);

  int64_t* out = args.out.as<int64_t>();
  int64_t kept = 0;
  for (int32_t i = 0; i < count; ++i) out[kept] = id_of(keys[i]), kept += keep[i];
  return kept;
}

}  // namespace

int64_t nms(const NmsArgs& args, Context& context) {
  return (any_float64(args.boxes, args.scores) ? nms_in<double> : nms_in<float>)(args, context.threads);
}

}  // namespace ssd::SSD_ISA
