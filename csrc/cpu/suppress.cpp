// A vector of candidates at a time is tested against the list of kept boxes. That is quadratic, so when the list is
// heading for a length at which a tree is cheaper, the group starts again in a BoxTree.
#include "cpu/suppress.h"

#include "cpu/box_tree.h"
#include "cpu/parallel.h"

namespace ssd::SSD_ISA {

template <class T>
class GroupSuppressor {
 public:
  GroupSuppressor() {}  // not defaulted, or `GroupSuppressor()` would clear the buffers' storage

  void operator()(const Box<T>* boxes, int32_t count, T threshold, uint8_t* keep) {
    using V = Vec<T>;
    int32_t kept_count = 0;
    for (int32_t first = 0; first < count; first += kLanes<T>) {
      if (is_tree_cheaper(count, first, kept_count)) return tree_.suppress(boxes, count, threshold, keep);
      MeasuredBox<T>* kept = kept_.reserve(kept_count + kLanes<T>, kept_count);
      const MeasuredBox<V> candidates = measure(load_boxes(boxes + first));
      const Outline<V> outlines(candidates, threshold);
      Box<T>* cores = cores_.reserve(kept_count + kLanes<T>, kept_count);
      V worst = {};
      const auto test = [&](int32_t begin, int32_t end) {
#pragma GCC unroll 4
        for (int32_t i = begin; i < end; ++i) worst = max(worst, iou(candidates, splat_box(kept[i])));
      };
      int32_t tested = 0;
      if (are_overlaps_rare(first, kept_count)) {  // then most runs of kept boxes can be ruled out
        for (; tested + kRun <= kept_count; tested += kRun) {
          if (any_cores_meet(outlines, cores + tested)) test(tested, tested + kRun);
        }
      }
      test(tested, kept_count);

      // Every hopeful is tested whether or not it falls on the way, so that no test waits for the one before.
      const Lanes hopefuls = lanes_of(worst <= threshold) & first_lanes<T>(count - first);
      Lanes alive = hopefuls;
      for_each_lane(hopefuls, [&](int lane) {
        const MeasuredBox<T> box = kept[kept_count] = box_in_lane(candidates, lane);
        cores[kept_count] = {outlines.x1[lane], outlines.y1[lane], outlines.x2[lane], outlines.y2[lane]};
        const Lanes beaten = lanes_of(iou(candidates, splat_box(box)) > threshold) & ~Lanes{1} << lane;
        const Lanes survives = alive >> lane & 1;
        alive &= ~(beaten & -survives);
        kept_count += survives;
      });
      using Flags = typename VectorOf<uint8_t, kLanes<T>>::type;
      store(keep + first, __builtin_convertvector(mask_of<T>(alive) & 1, Flags));
    }
  }

  // The same for the boxes at `members`. Writes nothing past `count` verdicts.
  void operator()(const Box<T>* boxes, const int32_t* members, int32_t count, T threshold, uint8_t* keep) {
    if (count == 1) *keep = 1;
    if (count <= 1) return;
    Box<T>* own = boxes_.reserve(count);
    for (int32_t i = 0; i < count; ++i) own[i] = boxes[members[i]];
    std::fill_n(own + count, kLanes<T>, Box<T>{});  // stale bytes may be slow subnormals
    (*this)(own, count, threshold, keep_.reserve(count));
    std::memcpy(keep, keep_, count);
  }

 private:
  static constexpr int kRun = 8;

  // Cores are apart if one of four differences is negative, which their sign bits tell without a comparison.
  static SSD_SHARED bool any_cores_meet(const Outline<Vec<T>>& a, const Box<T>* b) {
    const auto sign = [](Vec<T> difference) { return (IntVec<T>)difference; };
    IntVec<T> apart = splat<Int<T>>(-1);
    for (int i = 0; i < kRun; ++i) {
      apart &= sign(a.x2 - b[i].x1) | sign(b[i].x2 - a.x1) | sign(a.y2 - b[i].y1) | sign(b[i].y2 - a.y1);
    }
    return lanes_of(apart >= 0);
  }

  static bool are_overlaps_rare(double done, double kept) { return 4 * kept > 3 * done; }

  static bool is_tree_cheaper(double count, double done, double kept) {
    // Estimates, in units of one vector IoU.
    constexpr double kPerBox = 14, kPerSearch = 45;
    if (kept < 4 * kLanes<T>) return false;
    const double left = count - done, still_to_keep = left * kept / done;
    const double per_test = are_overlaps_rare(done, kept) ? 0.5 : 1;
    return per_test * left / kLanes<T> * (kept + still_to_keep / 2) >
           count * kPerBox + (kept + still_to_keep) * kPerSearch;
  }

  StackBuffer<MeasuredBox<T>> kept_;
  StackBuffer<Box<T>> cores_, boxes_;
  StackBuffer<uint8_t> keep_;
  BoxTree<T> tree_;
};

template <class T>
void suppress(const Box<T>* boxes, const int32_t* groups, int32_t group_count, int32_t count, T threshold, int threads,
              uint8_t* keep) {
  if (threshold >= 1 || count <= 1) return void(std::memset(keep, 1, count));
  if (!groups || group_count == 1) return GroupSuppressor<T>()(boxes, count, threshold, keep);

  StackBuffer<int32_t> numbers(group_count + 1 + int64_t{count});
  int32_t *starts = numbers.zeros(group_count + 1), *members = starts + group_count + 1;
  for (int32_t i = 0; i < count; ++i) ++starts[groups[i]];
  for (int32_t group = 0; group < group_count; ++group) starts[group + 1] += starts[group];
  for (int32_t i = count - 1; i >= 0; --i) members[--starts[groups[i]]] = i;

  // Verdicts stay in group order until all threads are done, so that they do not fight over cache lines.
  StackBuffer<uint8_t> verdicts(count);
  const int32_t groups_per_item = divide_up(group_count, 16 * threads);
  for_items(divide_up(group_count, groups_per_item), threads_for(count * 5.0, threads), [&] {
    return [&, suppressor = GroupSuppressor<T>()](int64_t item) mutable {
      const int32_t first = item * groups_per_item, end = min(first + groups_per_item, group_count);
      for (int32_t group = first; group < end; ++group) {
        suppressor(boxes, members + starts[group], starts[group + 1] - starts[group], threshold,
                   verdicts + starts[group]);
      }
    };
  });
  for (int32_t i = 0; i < count; ++i) keep[members[i]] = verdicts[i];
}

template void suppress(const Box<float>*, const int32_t*, int32_t, int32_t, float, int, uint8_t*);
template void suppress(const Box<double>*, const int32_t*, int32_t, int32_t, double, int, uint8_t*);

}  // namespace ssd::SSD_ISA
