#include "tandem/graph/internal/planner.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <random>
#include <utility>

namespace tandem {
namespace {

std::vector<size_t> sorted_by(std::span<const Lifetime> buffers, const auto& key) {
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t index) { return key(buffers[index]); });
  return order;
}

// Finds the placed buffers that are live with a given one, without looking at the others. It is a
// binary tree over the buffers in order of first use, where each node knows its latest last use.
class PlacedBuffers {
 public:
  explicit PlacedBuffers(std::span<const Lifetime> buffers)
      : buffers_(buffers),
        by_first_(sorted_by(buffers, [](const Lifetime& buffer) { return buffer.first; })),
        leaves_(std::bit_ceil(buffers.size())),
        leaf_of_(buffers.size()),
        latest_(2 * leaves_, -1) {
    for (size_t rank = 0; rank < by_first_.size(); ++rank)
      leaf_of_[by_first_[rank]] = leaves_ + rank;
  }

  void add(size_t index) {
    for (size_t node = leaf_of_[index]; node > 0; node /= 2)
      latest_[node] = std::max(latest_[node], buffers_[index].last);
  }

  void for_each_live_with(const Lifetime& buffer, const auto& visit) const {
    search(1, 0, leaves_, buffer, visit);
  }

 private:
  void search(size_t node, size_t rank, size_t width, const Lifetime& buffer,
              const auto& visit) const {
    if (latest_[node] < buffer.first || buffers_[by_first_[rank]].first > buffer.last) return;
    if (width == 1) {
      visit(by_first_[rank]);
      return;
    }
    search(2 * node, rank, width / 2, buffer, visit);
    search((2 * node) + 1, rank + (width / 2), width / 2, buffer, visit);
  }

  std::span<const Lifetime> buffers_;
  std::vector<size_t> by_first_;
  size_t leaves_;
  std::vector<size_t> leaf_of_;
  std::vector<int> latest_;
};

// Puts each buffer in turn at the lowest offset that is free for its whole life.
MemoryPlan place_in_order(std::span<const Lifetime> buffers, const std::vector<size_t>& order) {
  MemoryPlan plan{std::vector<int64_t>(buffers.size())};
  PlacedBuffers placed(buffers);
  std::vector<std::pair<int64_t, int64_t>> taken;
  for (const size_t index : order) {
    taken.clear();
    placed.for_each_live_with(buffers[index], [&](size_t other) {
      taken.emplace_back(plan.offsets[other], plan.offsets[other] + buffers[other].bytes);
    });
    std::ranges::sort(taken);
    int64_t offset = 0;
    for (const auto& [begin, end] : taken) {
      if (begin - offset >= buffers[index].bytes) break;
      offset = std::max(offset, end);
    }
    plan.offsets[index] = offset;
    plan.bytes = std::max(plan.bytes, offset + buffers[index].bytes);
    placed.add(index);
  }
  return plan;
}

// Fills the arena from the bottom. Next is always the buffer that can lie lowest on those placed,
// and among equals, the earliest in `waiting`.
MemoryPlan place_lowest_first(std::span<const Lifetime> buffers, std::vector<size_t> waiting) {
  MemoryPlan plan{std::vector<int64_t>(buffers.size())};
  while (!waiting.empty()) {
    const auto lowest =
        std::ranges::min_element(waiting, {}, [&](size_t index) { return plan.offsets[index]; });
    const Lifetime& placed = buffers[*lowest];
    const int64_t top = plan.offsets[*lowest] + placed.bytes;
    plan.bytes = std::max(plan.bytes, top);
    waiting.erase(lowest);
    for (const size_t index : waiting) {
      if (buffers[index].first <= placed.last && placed.first <= buffers[index].last)
        plan.offsets[index] = std::max(plan.offsets[index], top);
    }
  }
  return plan;
}

// Largest first is usually at the bound. Where it is not, a search fills from the bottom, longest
// life first, and each try gives more weight to the buffers that stuck out above the bound.
MemoryPlan search_for_plan(std::span<const Lifetime> buffers) {
  constexpr size_t most_tries = 300;
  constexpr size_t most_pairs = 50'000'000;  // A try looks at every pair of buffers.
  const int64_t bound = memory_bound(buffers);
  std::vector<size_t> order =
      sorted_by(buffers, [](const Lifetime& buffer) { return -buffer.bytes; });
  MemoryPlan best = place_in_order(buffers, order);

  std::vector<double> weights;
  for (const Lifetime& buffer : buffers) weights.push_back(buffer.last - buffer.first + 1);
  std::minstd_rand random;
  const size_t tries = std::min(most_tries, most_pairs / ((buffers.size() * buffers.size()) + 1));
  for (size_t tried = 0; tried < tries && best.bytes - bound > bound / 100; ++tried) {
    std::ranges::stable_sort(order, {}, [&](size_t index) { return -weights[index]; });
    const MemoryPlan plan = place_lowest_first(buffers, order);
    if (plan.bytes < best.bytes) best = plan;
    for (const size_t index : order) {
      if (plan.offsets[index] + buffers[index].bytes > bound)
        weights[index] *= 1 + (static_cast<double>(random() % 1000) / 2000);
    }
  }
  return best;
}

// Each buffer in order of first use takes the place of a dead one of its size, or else a new place.
MemoryPlan place_by_size(std::span<const Lifetime> buffers) {
  MemoryPlan plan{std::vector<int64_t>(buffers.size())};
  std::map<int64_t, std::multimap<int, int64_t>> places;  // By size, then by last use.
  for (const size_t index :
       sorted_by(buffers, [](const Lifetime& buffer) { return buffer.first; })) {
    const auto [bytes, first, last] = buffers[index];
    std::multimap<int, int64_t>& alike = places[bytes];
    const bool is_free = !alike.empty() && alike.begin()->first < first;
    plan.offsets[index] = is_free ? alike.extract(alike.begin()).mapped()
                                  : std::exchange(plan.bytes, plan.bytes + bytes);
    alike.emplace(last, plan.offsets[index]);
  }
  return plan;
}

int64_t most_live_at_once(std::span<const Lifetime> buffers) {
  std::vector<Lifetime> counted(buffers.begin(), buffers.end());
  for (Lifetime& buffer : counted) buffer.bytes = 1;
  return memory_bound(counted);
}

}  // namespace

int64_t memory_bound(std::span<const Lifetime> buffers) {
  std::vector<std::pair<int, int64_t>> changes;
  for (const Lifetime& buffer : buffers) {
    changes.emplace_back(buffer.first, buffer.bytes);
    changes.emplace_back(buffer.last + 1, -buffer.bytes);
  }
  std::ranges::sort(changes);
  int64_t live = 0;
  int64_t most = 0;
  for (const auto& change : changes) most = std::max(most, live += change.second);
  return most;
}

// The search's time grows with the pairs of buffers that are live together. Where those are many,
// the small buffers get a part of the arena to themselves, which takes near-linear time.
MemoryPlan plan_memory(std::span<const Lifetime> buffers) {
  constexpr int64_t most_pairs = 1'000'000;
  constexpr int64_t small_bytes = 1024;
  if (most_live_at_once(buffers) * std::ssize(buffers) <= most_pairs)
    return search_for_plan(buffers);
  std::vector<Lifetime> large;
  std::vector<Lifetime> small;
  for (const Lifetime& buffer : buffers)
    (buffer.bytes > small_bytes ? large : small).push_back(buffer);
  const MemoryPlan lower = search_for_plan(large);
  const MemoryPlan upper = place_by_size(small);
  MemoryPlan plan{{}, lower.bytes + upper.bytes};
  auto next_large = lower.offsets.begin();
  auto next_small = upper.offsets.begin();
  for (const Lifetime& buffer : buffers)
    plan.offsets.push_back(buffer.bytes > small_bytes ? *next_large++
                                                      : lower.bytes + *next_small++);
  return plan;
}

}  // namespace tandem
