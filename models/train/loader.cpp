#include "tandem/models/train/loader.h"

#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <future>
#include <numeric>

#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/hash.h"
#include "tandem/runtime/internal/threads.h"
#include "tandem/runtime/settings.h"

namespace tandem {
namespace {

class Workers {
 public:
  using Task = std::packaged_task<Sample()>;

  Workers() = default;
  ~Workers() {
    {
      const std::scoped_lock lock(mutex_);
      is_stopping_ = true;
    }
    has_task_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  // As many as the system allows.
  void start(int count) {
    threads_.reserve(count);
    while (std::ssize(threads_) < count) {
      std::thread thread = detail::start_thread([this] { work(); });
      if (!thread.joinable()) return;
      threads_.push_back(std::move(thread));
    }
  }

  size_t size() const { return threads_.size(); }

  // With no thread, it runs at once.
  void run(Task task) {
    if (threads_.empty()) return task();
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    has_task_.notify_one();
  }

 private:
  void work() {
    set_num_threads(1);
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      has_task_.wait(lock, [&] { return is_stopping_ || !tasks_.empty(); });
      if (is_stopping_) return;
      Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable has_task_;
  std::deque<Task> tasks_;
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace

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
    workers_.start(options.workers);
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

  // A forked child has none of the workers, and finds their locks and batches in any state. So it
  // can neither use this queue nor destroy it.
  bool is_inherited() const { return process_ != getpid(); }

  // A new queue of the batches that this one has yet to give.
  std::unique_ptr<Queue> rest() const {
    LoaderOptions options = options_;
    options.first_batch = planned_ - std::ssize(results_);
    auto queue = std::make_unique<Queue>(*dataset_, options);
    queue->share = share;
    return queue;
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
      Workers::Task task([this, indices, seed] {
        const DeviceScope on_host(cpu());
        return dataset_->batch(indices, seed);
      });
      results_.emplace_back(task.get_future(),
                            BatchShare{part == options_.rank ? std::ssize(indices) : 0, size});
      workers_.run(std::move(task));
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

  const Dataset* dataset_;
  LoaderOptions options_;
  int64_t per_epoch_;
  int64_t planned_;
  std::vector<int64_t> order_;
  std::deque<std::pair<std::future<Sample>, BatchShare>> results_;
  pid_t process_ = getpid();
  Workers workers_;  // Last, so that they end first.
};

Loader::Loader(const Dataset& dataset, const LoaderOptions& options)
    : queue_(std::make_unique<Queue>(dataset, options)) {}

Loader::~Loader() {
  if (queue_->is_inherited()) std::ignore = queue_.release();
}

std::optional<Sample> Loader::next() {
  if (queue_->is_inherited()) std::ignore = std::exchange(queue_, queue_->rest()).release();
  return queue_->next();
}

BatchShare Loader::share() const { return queue_->share; }

}  // namespace tandem
