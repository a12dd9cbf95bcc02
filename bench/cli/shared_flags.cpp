#include "tandem/bench/cli/shared_flags.h"

#include <sstream>

#include "tandem/models/io/internal/numbers.h"
#include "tandem/models/zoo/internal/limits.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/settings.h"

namespace tandem::bench {
namespace {

using zoo::max_image_side;

// As CLI11 should read it. By itself it takes 010 for 8, 0,9 for 9, and NaN for within any range.
template <class T>
std::string checked_number(const std::string& text, bool is_in_list) {
  // As in 1,024, which is not meant as a list.
  if (is_in_list && text.starts_with('0'))
    throw CLI::ValidationError("'" + text + "' starts with 0; write no comma between thousands");
  if (const std::optional<T> number = detail::parse_number<T>(text))
    return std::is_integral_v<T> ? fmt::to_string(*number) : CLI::detail::trim_copy(text);
  const bool has_comma = text.find(',') != std::string::npos;
  throw CLI::ValidationError(fmt::format(
      "'{}' is not a {}; {}", text,
      std::is_integral_v<T> ? std::is_signed_v<T> ? "whole number" : "whole number from 0 up"
                            : "finite number",
      has_comma               ? "write a point for a decimal comma, and no comma between thousands"
      : std::is_integral_v<T> ? "write up to 18 decimal digits"
                              : "write it as 0.001 or 1e-3, with no NaN or infinity"));
}

Size2d parse_image_size(const std::string& text) {
  const auto side = [&](std::string_view digits) {
    const int64_t value = detail::parse_number<int64_t>(digits).value_or(0);
    if (value < 1 || value > max_image_side) {
      throw CLI::ValidationError("--image-size", text + " is not N or HxW, with sides of 1 to " +
                                                     std::to_string(max_image_side));
    }
    return value;
  };
  const size_t cross = text.find_first_of("xX");
  if (cross == std::string::npos) return side(text);
  return {side(text.substr(0, cross)), side(text.substr(cross + 1))};
}

}  // namespace

CLI::IsMember one_of(std::vector<std::string> choices) {
  return CLI::IsMember(std::move(choices), CLI::ignore_case);
}

void read_numbers_strictly(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const std::string type = option->get_type_name();
    const auto check = type.starts_with("FLOAT")  ? checked_number<double>
                       : type.starts_with("UINT") ? checked_number<uint64_t>
                       : type.starts_with("INT")  ? checked_number<int64_t>
                                                  : nullptr;
    if (check == nullptr) continue;
    option->transform([check, option](const std::string& text) {
      return check(text, option->get_delimiter() != 0 && option->count() > 1);
    });
  }
}

CLI::Validator from_zero_to(double most) {
  return {[most](const std::string& text) {
            const double number = detail::parse_number<double>(text).value_or(-1);
            return number >= 0 && number <= most ? ""
                                                 : fmt::format("{} is not 0 to {}", text, most);
          },
          ""};
}

void add_overwrite_flag(CLI::App& command, bool& overwrites) {
  command.add_flag("--overwrite", overwrites, "Let an output replace a checkpoint or weights");
}

void add_output_flags(CLI::App& command, Session& session) {
  command.add_flag("--json", session.json, "Print one JSON object in place of tables");
}

void add_execution_flags(CLI::App& command, Session& session) {
  add_output_flags(command, session);
  Execution& execution = session.execution;
  const auto set_modes = [&execution](const std::vector<std::string>& names) {
    for (const std::string& name : names)
      execution.modes.push_back(parse_mode(name).value_or(Mode::eager));
  };
  command
      .add_option_function<std::vector<std::string>>("--mode", set_modes,
                                                     "One or several, with commas")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform(one_of({"eager", "async", "replay", "graph"}));
  command.add_option("--dtype", execution.dtype, "The type that the model computes in")
      ->transform(one_of({"f32", "bf16", "f16"}));
  command
      .add_option("--weights-dtype", execution.weights_dtype,
                  "The type that weights are stored in; but for a model folder, it is then also "
                  "the default of --dtype")
      ->transform(one_of({"f32", "bf16", "f16", "q8", "q4"}));
  command.add_option("--data-format", execution.data_format, "The axis order of image inputs")
      ->transform(one_of({"nchw", "nhwc"}));
  command.add_option("--device", execution.device, "cpu, cuda or cuda:N")
      ->transform([](std::string name) {
        name = CLI::detail::to_lower(name);
        const bool is_numbered = name.starts_with("cuda:") && name.size() > 5 && name.size() < 9 &&
                                 name.find_first_not_of("0123456789", 5) == std::string::npos;
        if (name != "cpu" && name != "cuda" && !is_numbered)
          throw CLI::ValidationError(name + " is not cpu, cuda or cuda:N");
        return name;
      });
  command
      .add_option("--tf32", execution.tf32,
                  "Whether a GPU may round f32 products to TF32; by default, off")
      ->transform(one_of({"on", "off"}));
  command
      .add_option("--deterministic", execution.deterministic,
                  "Whether a GPU must repeat its bits; by default, on")
      ->transform(one_of({"on", "off"}));
  command.add_option("--threads", execution.threads, "By default, every allowed core")
      ->check(CLI::Range(1, max_threads));
  command
      .add_option("--kernel-library", execution.kernel_library,
                  "What computes matmuls and convolutions")
      ->transform(one_of({"automatic", "builtin", "onednn"}));
  command
      .add_option("--winograd", execution.winograd, "Whether 3x3 and 5x5 convolutions may use it")
      ->transform(one_of({"on", "off"}));
  command.add_option("--seed", execution.seed, "Of random weights and inputs");
}

void add_timing_flags(CLI::App& command, Session& session) {
  add_execution_flags(command, session);
  command
      .add_option("--feed", session.timing.feed,
                  "With host, each iteration copies its inputs to the device")
      ->transform(one_of({"host", "device"}));
  command
      .add_option("--warmup", session.timing.warmup,
                  "Iterations after the first call; by default, until times settle")
      ->check(CLI::Range(0, max_iterations));
  command
      .add_option("--iters", session.timing.iters,
                  "Timed samples of each mode; by default, a few seconds' worth")
      ->check(CLI::Range(1, max_iterations));
}

void add_image_size_flag(CLI::App& command, std::optional<Size2d>& size) {
  command.add_option_function<std::string>(
      "--image-size", [&size](const std::string& text) { size = parse_image_size(text); },
      "N or HxW");
}

CLI::Option* add_weights_flag(CLI::App& command, std::string& weights) {
  return command.add_option("--weights", weights, "A safetensors file, or Darknet's .weights");
}

// How many there must be depends on the model.
void add_anchors_flag(CLI::App& command, std::string& anchors, const char* help) {
  command.add_option("--anchors", anchors, help)->check([](std::string text) -> std::string {
    if (text == "fitted" || text == "published") return "";
    std::ranges::replace(text, ',', ' ');
    std::istringstream words(text);
    for (std::string word; words >> word;) {
      if (detail::parse_number<float>(word).value_or(0) <= 0)
        return word + " is not a size above 0, with no NaN or infinity";
    }
    return "";
  });
}

void add_batch_flags(CLI::App& command, std::optional<int64_t>& batch, Session& session) {
  command.add_option("--batch", batch, "Items in each iteration, or the steps of a loop")
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 32));
  const std::map<std::string, double> units{{"ns", 1e-9}, {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}};
  command.add_option_function<std::string>(
      "--dispatch-delay",
      [&delay = session.execution.dispatch_delay, units](const std::string& text) {
        const size_t end = std::min(text.find_first_of("nums"), text.size());
        const auto unit = units.find(text.substr(end));
        const double value = detail::parse_number<double>(text.substr(0, end)).value_or(-1);
        delay = unit == units.end() ? value : value * unit->second;
        if ((unit == units.end() && text != "0") || value < 0 || delay > 1) {
          throw CLI::ValidationError(
              "--dispatch-delay",
              text + " is not a time of up to 1s, such as 500ns or 1.5ms, with no comma or NaN");
        }
      },
      "Spin this long in each eager op, as in 20us");
}

void add_trace_scope_flag(CLI::App& command, std::string& scope) {
  command
      .add_option(
          "--trace-scope", scope,
          "In training, trace the model's call, that and the update apart, or the whole step")
      ->transform(one_of({"forward", "split", "step"}));
}

void add_dim_flag(CLI::App& command, std::map<std::string, int64_t>& dims) {
  const auto set_dims = [&dims](const std::vector<std::string>& settings) {
    for (const std::string& text : settings) {
      const size_t equals = text.rfind('=');
      const int64_t size = detail::parse_number<int64_t>(text.substr(equals + 1)).value_or(0);
      if (equals == std::string::npos || size < 1)
        throw CLI::ValidationError("--dim", text + " is not NAME=N, with N from 1 up");
      if (dims.try_emplace(text.substr(0, equals), size).first->second != size)
        throw CLI::ValidationError("--dim", text + " contradicts an earlier one");
    }
  };
  command
      .add_option_function<std::vector<std::string>>("--dim", set_dims,
                                                     "NAME=N, for a symbolic size of an ONNX file")
      ->allow_extra_args(false);
}

void add_workload_flags(CLI::App& command, WorkloadOptions& workload, Session& session) {
  command
      .add_option("workload", workload.model.name,
                  "A name from `bench list`, an ONNX file, or a Hugging Face model folder")
      ->required();
  add_dim_flag(command, workload.dims);
  command.add_option("--task", workload.task, "Inference, or a whole step of plain SGD")
      ->transform(one_of({"infer", "train"}));
  add_batch_flags(command, workload.batch, session);
  add_trace_scope_flag(command, workload.trace_scope);
  add_image_size_flag(command, workload.model.image_size);
  add_weights_flag(command, workload.model.weights);
  add_timing_flags(command, session);
  command
      .add_option("--input", workload.inputs,
                  "An .npy file for each input, in order or as NAME=FILE")
      ->allow_extra_args(false);
}

}  // namespace tandem::bench
