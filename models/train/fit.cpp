#include "tandem/models/train/fit.h"

#include <bit>
#include <cmath>

#include "tandem/models/train/internal/scoring.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/math.h"
#include "tandem/ops/reduce.h"
#include "tandem/runtime/async.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/clock.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/hash.h"

namespace tandem {
namespace detail {
namespace {

int64_t step_batch(const FitOptions& options) {
  int64_t batch = 0;
  if (options.accumulate < 1 || __builtin_mul_overflow(options.batch, options.accumulate, &batch))
    fail("fit: cannot accumulate {} batches; use 1 or more", options.accumulate);
  return batch;
}

class Run {
 public:
  Run(const Steps& steps, const nn::Optimizer& optimizer, const Dataset& data)
      : steps_(steps),
        model_(&steps.model),
        options_(&steps.options),
        data_(&data),
        ranks_(ranks_of(*options_)),
        train_(fed(steps,
                   [steps, &optimizer](const Sample& batch, double share, const Tensor& labels) {
                     return steps.train(optimizer, batch, share, labels);
                   })),
        evaluate_(evaluation_step(steps)),
        means_(steps),
        seed_(options_->seed),
        progress_{optimizer, options_->scaler ? &*options_->scaler : nullptr,
                  total_steps(data, *options_),
                  batches_per_epoch(data.size(), step_batch(*options_))} {}

  FitResult run() {
    const double start = steady_seconds();
    if (!options_->resume.empty() || ranks_ != nullptr) restore();
    result_.first_step = progress_.step;
    const nn::ModeScope training = model_->in_mode(true);
    Loader loader = loader_for(
        *data_, {step_batch(*options_), options_->shuffle, seed_, INT64_MAX, progress_.step},
        *options_);
    tell(&Callback::on_begin);
    // A run that was interrupted while it validated has an epoch to finish first.
    for (end_epoch_if_due(); goes_on(); end_epoch_if_due()) {
      write_checkpoints();
      take_step(loader);
    }
    if (scored_step_ != progress_.step && validate()) tell(&Callback::on_scores);
    confer();
    if (!progress_.is_interrupted) require_same_weights();
    result_.was_interrupted = progress_.is_interrupted;
    tell(&Callback::on_end);
    write_checkpoints();
    result_.steps = progress_.step;
    result_.wall_s = steady_seconds() - start;
    return std::move(result_);
  }

 private:
  void tell(void (Callback::*event)(FitProgress&)) {
    for (const auto& callback : options_->callbacks) {
      if (is_first_rank() || dynamic_cast<Reporter*>(callback.get()) == nullptr)
        ((*callback).*event)(progress_);
    }
  }

  bool is_first_rank() const { return ranks_ == nullptr || ranks_->rank() == 0; }

  // What one rank has been asked, all do at the same step.
  void confer() {
    const std::vector<double> votes = summed_over_ranks(
        {is_interrupted(*options_) ? 1. : 0., progress_.should_stop ? 1. : 0.}, *options_);
    progress_.is_interrupted = votes[0] != 0;
    progress_.should_stop = votes[1] != 0;
  }

  bool goes_on() {
    confer();
    return progress_.step < progress_.total_steps && !progress_.should_stop &&
           !progress_.is_interrupted;
  }

  int64_t bytes_sent() const { return ranks_ != nullptr ? ranks_->bytes_sent() : 0; }

  // The constants inside an optimizer or a callback cannot be compared, but what they do can. The
  // margin is for machines that round differently.
  void require_same_weights() const {
    if (ranks_ == nullptr) return;
    const NoGrad no_grad;
    double own = 0;
    for (const Variable& weight : progress_.optimizer.parameters())
      own += sum(abs(cast(weight, f64))).item<double>();
    const double mean = summed_over_ranks({own}, *options_)[0] / ranks_->size();
    if (summed_over_ranks({std::abs(own - mean) > 1e-7 * mean ? 1. : 0.}, *options_)[0] != 0) {
      fail(
          "fit: the ranks differ in their weights after step {}; give all the same optimizer "
          "settings and callbacks",
          progress_.step);
    }
  }

  LabelCounts labels_of_all_ranks(const Tensor& target, bool is_own) const {
    if (!may_be_padded(target)) return {};
    const auto [all, counted] = is_own ? label_counts(target) : LabelCounts{0, 0};
    const std::vector<double> sums = summed_over_ranks({all, counted}, *options_);
    return {sums[0], sums[1]};
  }

  void take_step(Loader& loader) {
    const double start = steady_seconds();
    if (result_.epoch_s.empty() || progress_.step % progress_.steps_per_epoch == 0)
      result_.epoch_s.push_back(0);
    const Sample batch = loader.next().value_or(Sample());
    result_.data_wait_s += steady_seconds() - start;
    tell(&Callback::on_step_begin);
    const auto [own, all] = loader.share();
    progress_.examples = all;
    const LabelCounts labels = labels_of_all_ranks(batch.target, own != 0);
    const int64_t sent_before = bytes_sent();
    try {
      const TensorList scores =
          train_(batch, static_cast<double>(own) / static_cast<double>(all),
                 labels.counted == labels.all ? Tensor() : tensor(labels.counted));
      sync();
      progress_.step_scores = means_.add(scores, progress_.examples, labels);
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      fail("fit: at step {}: {}", progress_.step + 1, error.what());
    }
    if (ranks_ != nullptr)
      result_.bytes_sent += bytes_sent() - sent_before - flag_bytes(progress_.optimizer);
    const double loss = progress_.step_scores.at("loss");
    if (!std::isfinite(loss)) {
      fail(
          "fit: the loss is {} at step {}; lower the learning rate, or find the op that made it "
          "with a td::NanCheck (--check-nans in bench)",
          std::isnan(loss) ? "NaN" : "infinite", progress_.step + 1);
    }
    ++progress_.step;
    progress_.epoch_scores = means_.get();
    result_.step_losses.push_back(loss);
    if (std::has_single_bit(result_.step_losses.size())) require_same_weights();
    result_.examples += progress_.examples;
    result_.validation.clear();
    tell(&Callback::on_step_end);
    result_.epoch_s.back() += steady_seconds() - start;
  }

  void end_epoch_if_due() {
    if (progress_.step / progress_.steps_per_epoch == progress_.epoch || !validate()) return;
    ++progress_.epoch;
    tell(&Callback::on_scores);
    tell(&Callback::on_epoch_end);
    result_.epochs.push_back(progress_.epoch_scores);
    means_.clear();
  }

  // False if it is interrupted.
  bool validate() {
    confer();
    if (progress_.is_interrupted) return false;
    progress_.epoch_scores = means_.get();
    const int64_t period =
        progress_.steps_per_epoch * std::max<int64_t>(options_->validate_every, 1);
    const bool is_due = progress_.step % period == 0 || progress_.step >= progress_.total_steps ||
                        progress_.should_stop;
    if (options_->validation != nullptr && is_due) {
      // Or a run that ended within an epoch would resume with other random numbers.
      const Tensor random_state = default_generator().state();
      std::optional<Scores> scores;
      try {
        scores = scores_over(*options_->validation, evaluate_, steps_);
      } catch (const Error&) {  // A bad held-out sample must not cost the epoch.
        default_generator().state().assign(random_state);
        write_checkpoints();
        throw;
      }
      default_generator().state().assign(random_state);
      if (!scores) return false;
      result_.validation = *scores;
      for (const auto& [name, value] : *scores) progress_.epoch_scores["val_" + name] = value;
    }
    scored_step_ = progress_.step;
    return true;
  }

  // The loop's own numbers come first, as Variables that hold their present values.
  std::vector<nn::NamedVariable> state() const {
    const auto number = [](auto value) { return Variable(tensor(static_cast<int64_t>(value))); };
    const std::vector<double> sums = means_.sums_over_whole_examples();
    std::vector<nn::NamedVariable> state{{"step", number(progress_.step)},
                                         {"epoch", number(progress_.epoch)},
                                         {"loader/seed", number(seed_)},
                                         {"loader/batch", number(step_batch(*options_))},
                                         {"loader/samples", number(data_->size())},
                                         {"epoch_samples", number(sums.back())},
                                         {"random", default_generator().state()}};
    for (size_t i = 0; i < means_.names().size(); ++i)
      state.push_back({"epoch_sums/" + means_.names()[i], Variable(tensor(sums[i]), false)});
    const auto add = [&](const std::string& prefix, const std::vector<nn::NamedVariable>& part) {
      for (const auto& [name, variable] : part) state.push_back({prefix + name, variable});
    };
    add("optimizer/", progress_.optimizer.state(model_->state()));
    if (progress_.scaler != nullptr) add("scaler/", progress_.scaler->state());
    for (const auto& callback : options_->callbacks) add("callbacks/", callback->state());
    return state;
  }

  // Each rank then draws from a sequence of its own, so that dropout masks differ.
  void copy_first_rank(std::vector<nn::NamedVariable> state) const {
    for (const nn::NamedVariable& entry : model_->state()) state.push_back(entry);
    // Such as a loss's own.
    for (const Variable& weight : progress_.optimizer.parameters()) {
      const auto is_it = [&](const auto& entry) { return entry.variable.id() == weight.id(); };
      if (std::ranges::none_of(state, is_it)) state.push_back({"", weight});
    }
    std::string run =
        fmt::format("{} {} {} {} {} {} {} {} {} {} {}", data_->size(), step_batch(*options_),
                    progress_.total_steps, options_->shuffle, options_->validate_every,
                    options_->validation != nullptr ? options_->validation->size() : 0,
                    options_->reduce_dtype.value_or(f64), options_->autocast.value_or(f64),
                    options_->clip_norm.value_or(-1), options_->accumulate,
                    options_->scaler && options_->scaler->is_dynamic());
    for (const auto& [name, variable] : state) run += name + to_string(variable.spec());
    if (!ranks_->all_equal(run))
      fail(
          "fit: the ranks differ in their model, optimizer, amount of data or options; give all "
          "the same");
    for (const auto& [name, variable] : state) variable.assign(ranks_->broadcast(variable));
    if (is_first_rank()) return;
    auto random = default_generator().state().value().to_vector<int64_t>();
    random[0] = static_cast<int64_t>(hash_mix(random[0], ranks_->rank()));
    default_generator().state().assign(tensor(random));
  }

  // From the checkpoint if there is one, and from rank 0 if there are several.
  void restore() {
    const std::vector<nn::NamedVariable> stored = state();
    UndoLog undo;
    if (!options_->resume.empty() && is_first_rank())
      load_checkpoint(model_->state(), stored, options_->resume);
    if (ranks_ != nullptr) copy_first_rank(stored);
    const auto value = [&](const std::string& name) {
      return std::ranges::find(stored, name, &nn::NamedVariable::name)->variable.value();
    };
    const auto number = [&](const char* name) { return value(name).item<int64_t>(); };
    const int64_t batch = number("loader/batch");
    const int64_t samples = number("loader/samples");
    progress_.step = number("step");
    progress_.epoch = number("epoch");
    const int64_t epochs_due = progress_.step / progress_.steps_per_epoch;
    if (batch != step_batch(*options_) || samples != data_->size() || progress_.epoch < 0 ||
        progress_.step < 0 || progress_.epoch > epochs_due || progress_.epoch < epochs_due - 1) {
      for (const auto& [variable, before] : undo.take()) variable.assign(before);
      fail(
          "{}: was saved at step {} with {} samples in batches of {}, and this run has {} in "
          "batches of {}; resume with the same data and batch, or load it as weights",
          options_->resume.string(), progress_.step, samples, batch, data_->size(),
          step_batch(*options_));
    }
    seed_ = number("loader/seed");
    for (size_t i = 0; i < means_.names().size(); ++i)
      means_.sums[i] = value("epoch_sums/" + means_.names()[i]).item<double>();
    means_.sums.back() = value("epoch_samples").item<double>();
  }

  void write_checkpoints() {
    for (const auto& [path, description] : std::exchange(progress_.checkpoints, {})) {
      try {
        if (is_first_rank()) save_checkpoint(model_->state(), state(), path, description);
      } catch (const Error& error) {
        fail("fit: at step {}: {}", progress_.step, error.what());
      }
    }
  }

  Steps steps_;
  const nn::AnyModule* model_;
  const FitOptions* options_;
  const Dataset* data_;
  const Communicator* ranks_;
  FedStep train_, evaluate_;
  Means means_;
  uint64_t seed_;
  FitProgress progress_;
  int64_t scored_step_ = -1;
  FitResult result_;
};

}  // namespace
}  // namespace detail

FitResult fit(const nn::AnyModule& model, const nn::Optimizer& optimizer, const ScoreFunction& loss,
              const Dataset& data, const FitOptions& options) {
  if (!loss || std::ranges::count(options.callbacks, nullptr) != 0)
    fail("fit: the loss or a callback is null");
  if (!is_float(options.reduce_dtype.value_or(f32)))
    fail("fit: cannot send gradients as {}; use a float dtype", options.reduce_dtype.value_or(f32));
  return detail::Run({model, loss, options}, optimizer, data).run();
}

int64_t total_steps(const Dataset& data, const FitOptions& options) {
  if (options.epochs.value_or(0) < 0 || options.steps.value_or(0) < 0)
    fail("fit: the epochs or the steps are negative; use 0 or more");
  const int64_t per_epoch = batches_per_epoch(data.size(), detail::step_batch(options));
  const int64_t epochs = options.epochs.value_or(options.steps ? INT64_MAX : 1);
  return std::min(std::min(epochs, INT64_MAX / per_epoch) * per_epoch,
                  options.steps.value_or(INT64_MAX));
}

}  // namespace tandem
