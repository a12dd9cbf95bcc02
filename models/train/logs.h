// Log writers, for `fit` or a hand-written loop. Each makes its folder, and flushes every record.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <variant>

namespace tandem {
namespace detail {
class AppendedFile;
}  // namespace detail

/// Receives named numbers.
class ScalarWriter {
 public:
  ScalarWriter(const ScalarWriter&) = delete;
  ScalarWriter& operator=(const ScalarWriter&) = delete;
  virtual ~ScalarWriter();

  virtual void scalar(const std::string& name, double value, int64_t step) = 0;

 protected:
  ScalarWriter();
  /// For one that calls `append`.
  explicit ScalarWriter(const std::filesystem::path& file);
  void append(std::string_view record);

 private:
  std::unique_ptr<detail::AppendedFile> file_;
};

/// Writes a new TensorBoard event file.
class TensorBoardWriter final : public ScalarWriter {
 public:
  explicit TensorBoardWriter(const std::filesystem::path& folder);

  void scalar(const std::string& name, double value, int64_t step) override;

  /// Tells TensorBoard to forget what the folder's earlier files say from `step` on.
  void restart_at(int64_t step);

 private:
  void write_event(int64_t step, const std::string& content);
};

/// Appends to `metric.log`, one JSON object on each line. JSON has no NaN or infinity, so those are
/// skipped with a warning.
class MetricLogWriter final : public ScalarWriter {
 public:
  explicit MetricLogWriter(const std::filesystem::path& folder);

  void scalar(const std::string& name, double value, int64_t step) override;
};

struct RunInfo {
  std::string model;
  std::string dataset;
  std::map<std::string, std::variant<std::string, int64_t, double, bool>> parameters = {};
  std::string test_id = {};
};

/// Replaces `benchmark_run.log`: one line of JSON on the run and the machine.
void write_run_log(const std::filesystem::path& folder, const RunInfo& run);

}  // namespace tandem
