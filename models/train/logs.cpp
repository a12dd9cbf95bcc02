// The JSON logs have the fields of the benchmark logger in TensorFlow's official models, so tools
// that read those read these.
#include "tandem/models/train/logs.h"

#include <fmt/chrono.h>
#include <unistd.h>

#include <cmath>
#include <thread>

#include "tandem/models/io/internal/file.h"
#include "tandem/models/io/internal/json.h"
#include "tandem/runtime/internal/host.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

std::string timestamp() {
  using namespace std::chrono;
  const int64_t micros =
      duration_cast<microseconds>(system_clock::now().time_since_epoch()).count();
  return fmt::format("{:%Y-%m-%dT%H:%M:%S}.{:06}Z", fmt::gmtime(micros / 1'000'000),
                     micros % 1'000'000);
}

std::string line_of(const Json& record) { return detail::json_text(record) + "\n"; }

const std::filesystem::path& in_a_folder(const std::filesystem::path& file) {
  std::error_code error;
  if (file.has_parent_path()) std::filesystem::create_directories(file.parent_path(), error);
  if (error) {
    fail("{}: the folder cannot be made ({}); give another path", file.parent_path().string(),
         error.message());
  }
  return file;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

Json run_parameters(const RunInfo& run) {
  constexpr std::array keys{"string_value", "long_value", "float_value", "bool_value"};
  Json list = Json::array();
  for (const auto& [name, value] : run.parameters) {
    Json entry = std::visit([](const auto& held) { return Json(held); }, value);
    if (entry.is_boolean()) entry = entry == true ? "True" : "False";
    list.push_back({{"name", name}, {keys[value.index()], entry}});
  }
  return list;
}

Json environment_variables() {
  Json list = Json::array();
  for (const char* name : {"TANDEM_CHECK_TRACES", "TANDEM_MODE"}) {
    if (const char* value = std::getenv(name)) list.push_back({{"name", name}, {"value", value}});
  }
  return list;
}

// Of those in use.
Json gpu_info() {
  if (default_device().is_cpu()) return {{"count", 0}};
  return {{"count", 1}, {"model", device_name(default_device())}};
}

Json machine_config() {
  const auto number = [](const char* file, const char* key) {
    return std::strtod(detail::system_fact(file, key).c_str(), nullptr);
  };
  const auto memory = [&](const char* key) {
    return std::llround(1024 * number("/proc/meminfo", key));
  };
  return {{"cpu_info",
           {{"num_cores", std::thread::hardware_concurrency()},
            {"cpu_info", device_name(cpu())},
            {"mhz_per_cpu", number("/proc/cpuinfo", "cpu MHz")}}},
          {"gpu_info", gpu_info()},
          {"memory_total", memory("MemTotal")},
          {"memory_available", memory("MemAvailable")}};
}

}  // namespace

ScalarWriter::ScalarWriter(const std::filesystem::path& file)
    : file_(std::make_unique<detail::AppendedFile>(in_a_folder(file))) {}

ScalarWriter::ScalarWriter() = default;

ScalarWriter::~ScalarWriter() = default;

void ScalarWriter::append(std::string_view record) { file_->append(record); }

MetricLogWriter::MetricLogWriter(const std::filesystem::path& folder)
    : ScalarWriter(folder / "metric.log") {}

void MetricLogWriter::scalar(const std::string& name, double value, int64_t step) {
  if (!std::isfinite(value)) {
    warn(fmt::format("metric.log: {} is {} at step {}, and is left out", name, value, step));
    return;
  }
  append(line_of({{"name", name},
                  {"value", value},
                  {"unit", nullptr},
                  {"global_step", step},
                  {"timestamp", timestamp()},
                  {"extras", Json::array()}}));
}

void write_run_log(const std::filesystem::path& folder, const RunInfo& run) {
  detail::OutputFile file(in_a_folder(folder / "benchmark_run.log"));
  file.write(
      line_of({{"model_name", run.model},
               {"dataset", {{"name", run.dataset}}},
               {"test_id", run.test_id.empty() ? Json() : Json(run.test_id)},
               {"run_date", timestamp()},
               {"tensorflow_version", {{"version", "tandem " TANDEM_VERSION}, {"git_hash", ""}}},
               {"tensorflow_environment_variables", environment_variables()},
               {"machine_config", machine_config()},
               {"run_parameters", run_parameters(run)}}));
  file.commit();
}

}  // namespace tandem
