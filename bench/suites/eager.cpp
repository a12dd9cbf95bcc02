#include "tandem/bench/suites/eager.h"

#include "tandem/bench/study/internal/harness.h"
#include "tandem/bench/study/internal/runnable.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/suites/suite.h"
#include "tandem/bench/support/rows.h"
#include "tandem/bench/support/terminal.h"
#include "tandem/bench/workloads/steps.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

struct Case {
  std::string label;
  bool trains;
  Mode mode;
  std::string scope;  // What a traced mode traces.
  bool from_host;     // Whether each iteration's inputs come from a dataset, or a feed.
  int64_t batch = 0;
  int warmup = 0, iters = 0;

  bool is_whole_graph() const { return is_traced(mode) && scope == "step"; }
};

// The published labels, and each of them with every other mode, scope and source of data.
std::vector<Case> labelled_cases() {
  std::vector<Case> cases;
  const auto add_traced = [&](const std::string& label, bool trains, const char* scope,
                              bool from_host) {
    cases.push_back({label, trains, Mode::graph, scope, from_host});
    cases.push_back({label + "_replay", trains, Mode::replay, scope, from_host});
  };
  for (const std::string work : {"apply", "train", "train_dataset"}) {
    const bool trains = work != "apply";
    const bool has_dataset = work == "train_dataset";
    const std::string label = "eager_" + work;
    cases.push_back({label, trains, Mode::eager, "forward", has_dataset});
    cases.push_back({label + "_async", trains, Mode::async, "forward", has_dataset});
    add_traced(label + "_with_defun", trains, trains ? "split" : "forward", has_dataset);
    if (trains) add_traced(label + "_with_defun_forward", true, "forward", has_dataset);
    add_traced(!trains       ? "graph_apply"
               : has_dataset ? "graph_train"
                             : "graph_train_no_dataset",
               trains, "step", !trains || has_dataset);
  }
  return cases;
}

std::vector<int64_t> batches_of(const Case& one, const SuiteSizes& sizes) {
  if (sizes.batch || sizes.is_quick) return {sizes.batch.value_or(2)};
  if (!one.trains) return {64};
  return one.is_whole_graph() ? std::vector<int64_t>{16, 32, 64} : std::vector<int64_t>{16, 32};
}

std::vector<Case> chosen_cases(const EagerSuiteOptions& options, const Session& session) {
  const std::vector<Case> all = labelled_cases();
  for (const std::string& label : options.labels) {
    if (std::ranges::count(all, label, &Case::label) == 0)
      throw UsageError(fmt::format("there is no label {}; docs/suites.md lists them", label));
  }
  const auto allows = [](const auto& listed, const auto& value) {
    return listed.empty() || std::ranges::count(listed, value) != 0;
  };
  std::vector<Case> cases;
  for (Case one : all) {
    if (!allows(options.labels, one.label) || !allows(session.execution.modes, one.mode) ||
        !options.choice.has_task(one.trains))
      continue;
    one.warmup = session.timing.warmup.value_or(options.sizes.is_quick               ? 1
                                                : one.trains == one.is_whole_graph() ? 5
                                                                                     : 3);
    one.iters = session.timing.iters.value_or(options.sizes.is_quick ? 2 : one.trains ? 10 : 30);
    for (const int64_t batch : batches_of(one, options.sizes))
      cases.emplace_back(one).batch = batch;
  }
  if (cases.empty()) throw UsageError("no case has that --label, --mode and --task");
  return cases;
}

class RepeatedBatch final : public Dataset {
 public:
  explicit RepeatedBatch(const TensorList& inputs)
      : all_{inputs[0].to(cpu()), inputs[1].to(cpu())} {}
  int64_t size() const override { return all_.input.size(0); }
  Sample sample(int64_t index, const Generator& /*random*/) const override {
    return {take(all_.input, tensor(index)), take(all_.target, tensor(index))};
  }
  Sample batch(std::span<const int64_t> /*indices*/, uint64_t /*seed*/) const override {
    return all_;
  }

 private:
  Sample all_;
};

Subject subject_of(const Case& one, nn::AnyModule model, const zoo::ModelInfo& info,
                   const EagerSuiteOptions& options, const Session& session) {
  model.train(one.trains);
  const Tensor images = random_images(one.batch, image_size_for(info, options.sizes, 64),
                                      session.execution.is_nhwc(), session.execution.seed);
  const Forward forward = [model, is_nhwc = session.execution.is_nhwc()](const Tensor& x) {
    return call_model(model, x, is_nhwc);
  };
  if (!one.trains)
    return {[=](const TensorList& inputs) { return TensorList{forward(inputs[0])}; }, {images}};
  std::optional<zoo::DenseNet> regularised;
  if (info.name.starts_with("densenet") && !one.is_whole_graph())
    regularised = model.as<zoo::DenseNet>();
  const Loss loss = [regularised](const Tensor& logits, const TensorList& inputs) {
    const Tensor value = soft_cross_entropy(logits, inputs[1]);
    return regularised ? value + regularised->regularization_loss() : value;
  };
  const Tensor labels =
      randint(0, info.size.classes, {one.batch}, Generator(session.execution.seed));
  return training_step(
      forward, loss,
      std::make_shared<nn::SGD>(model.parameters(), one.is_whole_graph() ? 1.0 : 0.1), one.scope,
      {images, one_hot(labels, info.size.classes)});
}

struct CaseTime {
  double wall_time;
  double max_rel_error;
};

// One interval covers all the timed iterations. The first iteration is checked against eager's.
CaseTime time_case(const Case& one, const Subject& subject, const Session& session) {
  const Step step = runnable(subject, {one.mode}).call;
  std::optional<RepeatedBatch> dataset;
  std::optional<Loader> loader;
  if (one.trains && one.from_host)
    loader.emplace(dataset.emplace(subject.inputs),
                   LoaderOptions{one.batch, false, 0, one.warmup + one.iters});
  const Tensor fed = one.from_host ? subject.inputs[0].to(cpu()) : subject.inputs[0];
  const Device device = default_device();
  TensorList first;
  TensorList last;
  const auto iterate = [&](int times) {
    for (int i = 0; i < times; ++i) {
      if (const std::optional<Sample> batch = loader ? loader->next() : std::nullopt) {
        last = step({batch->input.to(device), batch->target.to(device)});
      } else if (one.trains) {
        last = step(subject.inputs);
      } else {
        last = {step({fed.to(device)})[0].to(cpu())};
        last[0].data();  // Waits for it.
      }
      if (first.empty()) first = last;
    }
  };
  double seconds = 0;
  {
    const SavedState restored_afterwards(subject);
    iterate(one.warmup);
    seconds = seconds_of([&] { iterate(one.iters); });
  }
  first[0] = first[0].to(device);
  const double error = max_rel_error(first, subject.step(subject.inputs));
  if (!(error <= tolerance_for(float_dtype(session.execution.dtype))))
    fail("{} differs from eager by {:.2g}, so no time is reported", one.label, error);
  if (!all(isfinite(last[0])).item<bool>())
    fail("{} ends in NaN or infinity, so no time is reported", one.label);
  return {seconds / one.iters, error};
}

Json row_of(const Case& one, const zoo::ModelInfo& info, const CaseTime& timing,
            const EagerSuiteOptions& options, const Session& session) {
  const double rate = static_cast<double>(one.batch) / timing.wall_time;
  const Size2d image = image_size_for(info, options.sizes, 64);
  Json row = settings_row(std::string(info.name), one.mode, session);
  row.update(
      {{"name",
        fmt::format("{}_{}_batch_{}_{}", one.label, default_device().is_cpu() ? "cpu" : "gpu",
                    one.batch, session.execution.is_nhwc() ? "channels_last" : "channels_first")},
       {"label", one.label},
       {"task", one.trains ? "train" : "infer"},
       {"batch", one.batch},
       {"image_size", size_text(image)},
       {"trace_scope", one.scope},
       {"feed", one.from_host ? "host" : "device"},
       {"quick", options.sizes.is_quick},
       {"warmup", one.warmup},
       {"iters", one.iters},
       {"wall_time", timing.wall_time},
       {"extras", {{"examples_per_sec", rate}}},
       {"items_per_s", rate},
       {"max_rel_error", timing.max_rel_error}});
  return row;
}

}  // namespace

void eager_suite(const EagerSuiteOptions& options, const Session& given) {
  Session session = given;
  if (!session.given.contains("--data-format") && default_device().is_cpu())
    session.execution.data_format = "nhwc";
  const std::vector<Case> cases = chosen_cases(options, session);
  std::vector<std::pair<const zoo::ModelInfo*, nn::AnyModule>> models;
  double seconds = 0;
  for (const std::string& name : options.choice.models) {
    const zoo::ModelInfo& info =
        require_model(name == "resnet50" ? "resnet50-tf" : "densenet121-tf");
    const Size2d image = image_size_for(info, options.sizes, 64);
    const Pace pace = pace_of(
        models.emplace_back(&info, random_model(info, image, session.execution)).second, image);
    for (const Case& one : cases) {
      seconds += (one.trains ? pace.train_s : pace.infer_s) *
                 static_cast<double>(one.batch * (one.warmup + one.iters + 1));
    }
  }
  announce(options.sizes, seconds);

  Json rows = Json::array();
  Table table({"model", "name", ">iters", ">wall_time", ">examples_per_sec"});
  for (const auto& [info, model] : models) {
    for (const Case& one : cases) {
      note("[{}/{}] {}, {}, batch {}", rows.size() + 1, models.size() * cases.size(), info->name,
           one.label, one.batch);
      const CaseTime timing =
          time_case(one, subject_of(one, model.clone(), *info, options, session), session);
      const Json& row = rows.emplace_back(row_of(one, *info, timing, options, session));
      table.add({row["workload"], row["name"], std::to_string(one.iters),
                 seconds_text(timing.wall_time),
                 fmt::format("{:.1f}", row["items_per_s"].get<double>())});
      trim_memory_cache(default_device());
    }
  }
  print_results(session, rows, table.text());
}

}  // namespace tandem::bench
