#include "tandem/models/train/loader.h"

#include <condition_variable>
#include <deque>
#include <future>
#include <numeric>
#include <thread>

#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/hash.h"
#include "tandem/runtime/settings.h"

namespace tandem {

int64_t batches_per_epoch(int64_t samples, int64_t batch) {
  if (samples < 1) fail("Loader: the dataset is empty");
  if (batch < 1) fail("Loader: the batch is {}; use 1 or more", batch);
  return batch == 2 ? std::max<int64_t>(samples / 2, 1) : ((samples - 1) / batch) + 1;
}

// The caller plans batches in order; the workers only load them.
class Loader::Queue {
 public:
  Queue(const Dataset& dataset, const LoaderOptions& options)
      : dataset_(&dataset),
        options_(options),
        per_epoch_(batches_per_epoch(dataset.size(), options.batch)),
        planned_(options.first_batch) {
    if (options.first_batch < 0 || options.workers < 0 || options.workers > max_threads) {
      fail("Loader: got a first batch of {} and {} workers; use 0 or more, and 0 to {}",
           options.first_batch, options.workers, max_threads);
    }
    if (options.rank < 0 || options.rank >= options.ranks)
      fail("Loader: got rank {} of {}; count from 0", options.rank, options.ranks);
    for (int i = 0; i < options.workers; ++i)
      workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    plan_ahead(2 * workers_.size());
  }

  std::optional<Sample> next() {
    plan_ahead((2 * workers_.size()) + 1);
    if (results_.empty()) return std::nullopt;
    std::future<Sample> result = std::move(results_.front().first);
    share = results_.front().second;
    results_.pop_front();
    return result.get();
  }

  BatchShare share;

 private:
  void plan_ahead(size_t count) {
    for (; results_.size() < count && planned_ / per_epoch_ < options_.epochs; ++planned_) {
      const uint64_t seed = detail::hash_mix(options_.seed, planned_ / per_epoch_);
      if (order_.empty() || planned_ % per_epoch_ == 0) order_ = order_for(seed);
      const int64_t start = start_of(planned_ % per_epoch_);
      const int64_t size = start_of((planned_ % per_epoch_) + 1) - start;
      const int64_t least = options_.batch / options_.ranks >= 2 ? 2 : 1;
      const int64_t parts = std::clamp<int64_t>(size / least, 1, options_.ranks);
      const int64_t part = options_.rank < parts ? options_.rank : 0;
      const auto indices = std::vector(order_.begin() + start + (size * part / parts),
                                       order_.begin() + start + (size * (part + 1) / parts));
      std::packaged_task task([this, indices, seed] {
        const DeviceScope on_host(cpu());
        return dataset_->batch(indices, seed);
      });
      results_.emplace_back(task.get_future(),
                            BatchShare{part == options_.rank ? std::ssize(indices) : 0, size});
      if (workers_.empty()) {
        task();
        continue;
      }
      const std::scoped_lock lock(mutex_);
      tasks_.push_back(std::move(task));
      has_task_.notify_one();
    }
  }

  std::vector<int64_t> order_for(uint64_t seed) const {
    if (options_.shuffle) return permutation(dataset_->size(), seed);
    std::vector<int64_t> order(dataset_->size());
    std::iota(order.begin(), order.end(), 0);
    return order;
  }

  int64_t start_of(int64_t batch) const {
    const auto size = std::ssize(order_);
    if (batch == per_epoch_) return size;
    const bool is_lone = batch > 0 && options_.batch > 1 && batch * options_.batch == size - 1;
    return (batch * options_.batch) - (is_lone ? 1 : 0);
  }

  void work(const std::stop_token& stop) {
    set_num_threads(1);
    std::unique_lock lock(mutex_);
    while (has_task_.wait(lock, stop, [&] { return !tasks_.empty(); }) && !stop.stop_requested()) {
      std::packaged_task<Sample()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      lock.lock();
    }
  }

  const Dataset* dataset_;
  LoaderOptions options_;
  int64_t per_epoch_;
  int64_t planned_;
  std::vector<int64_t> order_;
  std::deque<std::pair<std::future<Sample>, BatchShare>> results_;

  std::mutex mutex_;
  std::condition_variable_any has_task_;
  std::deque<std::packaged_task<Sample()>> tasks_;
  std::vector<std::jthread> workers_;  // Last, so that they end first.
};

Loader::Loader(const Dataset& dataset, const LoaderOptions& options)
    : queue_(std::make_unique<Queue>(dataset, options)) {}

Loader::~Loader() = default;

std::optional<Sample> Loader::next() { return queue_->next(); }

BatchShare Loader::share() const { return queue_->share; }

}  // namespace tandem
