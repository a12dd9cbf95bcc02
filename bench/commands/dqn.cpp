#include "tandem/bench/commands/dqn.h"

#include <unistd.h>

#include <cmath>
#include <ctime>
#include <fstream>

#include "tandem/bench/study/internal/runnable.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/support/rows.h"
#include "tandem/bench/support/terminal.h"
#include "tandem/bench/workloads/environments.h"
#include "tandem/bench/workloads/q_learning.h"
#include "tandem/runtime/internal/clock.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

constexpr int episodes_between_trials = 5;
constexpr int memory_readings = 50;

int64_t resident_bytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

// The latest transitions, one to a row: state, next state, action, reward, and whether it is final.
class ReplayMemory {
 public:
  explicit ReplayMemory(const Environment::Recipe& recipe)
      : features_(recipe.features),
        width_((2 * features_) + 3),
        capacity_(recipe.replay_size),
        rows_(capacity_ * width_) {}

  size_t size() const { return order_.size(); }

  void add(std::span<const float> state, std::span<const float> next, int action,
           const Environment::Outcome& outcome) {
    if (size() < capacity_) order_.push_back(size());
    auto row = rows_.begin() + static_cast<ptrdiff_t>(added_++ % capacity_ * width_);
    row = std::ranges::copy(next, std::ranges::copy(state, row).out).out;
    std::ranges::copy(
        std::array{static_cast<float>(action), outcome.reward, outcome.is_final ? 1.F : 0.F}, row);
  }

  /// Without replacement, as the inputs of q_update.
  TensorList sample(int64_t batch, Random& random) {
    sampled_.clear();
    for (size_t i = 0; std::cmp_less(i, batch); ++i) {
      std::swap(order_[i], order_[i + below(random, size() - i)]);
      const auto row = std::span(rows_).subspan(order_[i] * width_, width_);
      sampled_.insert(sampled_.end(), row.begin(), row.end());
    }
    const Tensor rows = tensor(sampled_, {batch, width_});
    const auto column = [&](int64_t index) {
      return squeeze(slice(rows, 1, (2 * features_) + index, (2 * features_) + index + 1), 1);
    };
    return {slice(rows, 1, 0, features_), cast(column(0), i64), column(1),
            slice(rows, 1, features_, 2 * features_), column(2)};
  }

 private:
  int64_t features_, width_;
  size_t capacity_;
  size_t added_ = 0;
  std::vector<float> rows_, sampled_;
  std::vector<size_t> order_;
};

class Agent {
 public:
  Agent(Mode mode, const DqnOptions& options, const Execution& execution)
      : world_(make_environment(options.environment)),
        recipe_(world_->recipe()),
        batch_(options.batch.value_or(default_dqn_batch)),
        random_(execution.seed),
        replay_(recipe_),
        online_(detail::make_model([&] { return q_network(recipe_.features, recipe_.actions); },
                                   first_weights("", execution))),
        target_(online_.clone()),
        update_(runnable(q_update(online_, target_, recipe_.discount, options.is_sliced,
                                  options.trace_scope),
                         {mode})
                    .call),
        choose_(runnable(
                    {[this](const TensorList& x) { return TensorList{argmax(online_(x[0]))}; }, {}},
                    {mode})
                    .call),
        state_(recipe_.features),
        next_(recipe_.features) {
    if (std::cmp_greater_equal(batch_, recipe_.replay_size)) {
      throw UsageError(fmt::format("--batch must be less than the replay memory's {} transitions",
                                   recipe_.replay_size));
    }
  }
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;

  const Environment::Recipe& recipe() const { return recipe_; }

  void train_one_episode() {
    world_->reset(random_);
    world_->observe(random_, state_);
    for (int move = 0; move < recipe_.moves_in_training; ++move) {
      const int action = uniform(random_) < recipe_.exploration
                             ? static_cast<int>(below(random_, recipe_.actions))
                             : best_action();
      const Environment::Outcome outcome = world_->move(action);
      world_->observe(random_, next_);
      replay_.add(state_, next_, action, outcome);
      std::swap(state_, next_);
      if (std::cmp_greater(replay_.size(), batch_)) {
        loss = update_(replay_.sample(batch_, random_))[0];
        ++updates;
      }
      if (++moves_ % recipe_.moves_between_target_updates == 0) copy_to_target();
      if (outcome.ends) break;
    }
  }

  double win_rate() {
    int wins = 0;
    for (int episode = 0; episode < recipe_.test_episodes; ++episode)
      wins += static_cast<int>(wins_greedily());
    return static_cast<double>(wins) / recipe_.test_episodes;
  }

  // A Q-network that keeps training on CartPole forgets how to balance.
  bool has_learned() {
    int wins = 0;
    while (wins < recipe_.wins_to_stop && wins_greedily()) ++wins;
    return wins != 0 && wins == recipe_.wins_to_stop;
  }

  int64_t updates = 0;
  Tensor loss = zeros({});

 private:
  bool wins_greedily() {
    world_->reset(random_);
    Environment::Outcome outcome{};
    int moves = 0;
    for (; moves < recipe_.moves_in_test && !outcome.ends; ++moves) {
      world_->observe(random_, state_);
      outcome = world_->move(best_action());
    }
    return world_->is_won(outcome, moves);
  }

  int best_action() const {
    return choose_({tensor(state_, {1, recipe_.features})})[0].item<int>();
  }

  void copy_to_target() const {
    const std::vector<Variable> targets = target_.parameters();
    const std::vector<Variable> sources = online_.parameters();
    for (size_t i = 0; i < targets.size(); ++i) targets[i].assign(sources[i]);
  }

  std::unique_ptr<Environment> world_;
  Environment::Recipe recipe_;
  int64_t batch_;
  int64_t moves_ = 0;
  Random random_;
  ReplayMemory replay_;
  nn::AnyModule online_, target_;
  Step update_, choose_;
  std::vector<float> state_, next_;
};

Json train(Mode mode, const DqnOptions& options, const Session& session) {
  Agent agent(mode, options, session.execution);
  int64_t episodes = options.episodes.value_or(agent.recipe().episodes);
  const double start = detail::steady_seconds();
  const auto elapsed = [&] { return detail::steady_seconds() - start; };
  const std::clock_t cpu_start = std::clock();
  const auto is_milestone = [&](int64_t episode, int count) {
    return episode * count / episodes != (episode - 1) * count / episodes;
  };
  std::vector<int64_t> resident;
  for (int64_t episode = 1; episode <= episodes; ++episode) {
    agent.train_one_episode();
    if (episode % episodes_between_trials == 0 && agent.has_learned()) episodes = episode;
    if (is_milestone(episode, memory_readings)) resident.push_back(resident_bytes());
    if (!is_milestone(episode, 10)) continue;
    const auto loss = agent.loss.item<double>();
    if (!std::isfinite(loss))
      fail("dqn: the loss is {} after {} updates; try another --seed", loss, agent.updates);
    note("{}: episode {} of {}, {} updates, last loss {:.3g}, {:.1f} s", to_string(mode), episode,
         episodes, agent.updates, loss, elapsed());
  }
  sync();
  const double wall_s = elapsed();
  const double cpu_s = static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC;
  Json row = settings_row(options.is_sliced ? "dqn-sliced" : "dqn", mode, session);
  row.update({{"task", "train"},
              {"trace_scope", options.trace_scope},
              {"env", options.environment},
              {"batch", options.batch.value_or(default_dqn_batch)},
              {"episodes", episodes},
              {"updates", agent.updates},
              {"wall_s", wall_s},
              {"cpu_utilization", cpu_s / wall_s},
              {"last_loss", agent.loss.item<double>()},
              {"win_rate", agent.win_rate()},
              {"resident_bytes", resident}});
  return row;
}

}  // namespace

void dqn_command(const DqnOptions& options, const Session& session) {
  Json rows = Json::array();
  Table table({"mode", ">episodes", ">updates", ">time", ">win rate", ">cores busy",
               ">memory at first", ">at last"});
  for (const Mode mode : session.execution.modes_or({Mode::eager, Mode::graph})) {
    const Json& row = rows.emplace_back(train(mode, options, session));
    table.add(
        {to_string(mode), count_text(row["episodes"]), count_text(row["updates"]),
         seconds_text(row["wall_s"]), fmt::format("{:.1f}%", 100 * row["win_rate"].get<double>()),
         fmt::format("{:.1f}", row["cpu_utilization"].get<double>()),
         bytes_text(row["resident_bytes"].front()), bytes_text(row["resident_bytes"].back())});
  }
  print_results(session, rows, table.text());
}

}  // namespace tandem::bench
