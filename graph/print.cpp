#include <fmt/ranges.h>

#include <bit>
#include <sstream>
#include <unordered_map>

#include "tandem/graph/graph.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/text.h"

namespace tandem {
namespace {

// One definition, as both formats show it.
struct Line {
  std::string operation;
  std::vector<ValueId> inputs, outputs;
  std::string attributes;
  std::string payload;  // It takes lines of its own.
  std::string scope;
  bool in_prelude = false;
};

std::string attrs_text(const Op& op, std::span<const int64_t> words) {
  std::string text;
  std::istringstream names(op.attribute_names);
  for (std::string field; !words.empty() && names >> field;) {
    const std::string name = field.substr(0, field.find(':'));
    const std::string kind = field.substr(std::min(field.size(), name.size() + 1));
    size_t count = 1;
    text += " " + name + "=";
    if (kind == "real") {
      text += fmt::format("{}", std::bit_cast<double>(words[0]));
    } else if (kind == "dtype") {
      text += to_string(static_cast<DType>(words[0]));
    } else if (kind == "device") {
      text += to_string(Device::from_word(words[0]));
    } else if (kind.empty()) {
      text += std::to_string(words[0]);
    } else {
      count = std::min(words.size(), kind == "list" ? words.size() : std::stoul(kind));
      text += fmt::format("[{}]", fmt::join(words.first(count), ","));
    }
    words = words.subspan(count);
  }
  return text;
}

std::vector<Line> lines_of(const Graph& graph) {
  std::vector<Line> lines;
  lines.reserve(graph.nodes.size());
  for (size_t i = 0; i < graph.arguments.size(); ++i)
    lines.push_back({fmt::format("argument {}", i), {}, {graph.arguments[i]}});
  for (size_t i = 0; i < graph.variables.size(); ++i)
    lines.push_back({fmt::format("variable {}", i), {}, {graph.variables[i].initial}});
  for (const auto& [value, tensor] : graph.constants) {
    const bool is_number = tensor.numel() == 1 && tensor.impl().data != nullptr;
    lines.push_back({is_number ? fmt::format("constant {:.7g}", tensor.item<double>()) : "constant",
                     {},
                     {value}});
  }
  for (const Node& node : graph.nodes) {
    lines.push_back({node.op->name, node.inputs, node.outputs,
                     attrs_text(*node.op, node.attrs.words()),
                     node.attrs.payload ? node.attrs.payload->text() : "",
                     detail::printable(node.scope), node.in_prelude});
  }
  for (size_t i = 0; i < graph.variables.size(); ++i) {
    if (graph.variables[i].is_written())
      lines.push_back({fmt::format("assign variable {}", i), {graph.variables[i].final}});
  }
  lines.push_back({"return", graph.results});
  return lines;
}

// The inside of a Graphviz string, with each line set flush left.
std::string dot_escaped(const std::string& text) {
  std::string escaped;
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') escaped += '\\';
    escaped += letter == '\n'  ? std::string("\\l")
               : letter == '&' ? std::string("&amp;")
                               : std::string(1, letter);
  }
  return escaped + "\\l";
}

}  // namespace

std::string to_string(const Graph& graph) {
  std::unordered_map<ValueId, size_t> numbers;  // In order of appearance, so passes leave no gaps.
  const auto list = [&](const std::vector<ValueId>& values, bool with_specs) {
    std::string text;
    for (const ValueId value : values) {
      text += fmt::format("{}%{}", text.empty() ? "" : ", ",
                          numbers.try_emplace(value, numbers.size()).first->second);
      if (with_specs) text += ": " + to_string(graph.values.at(value));
    }
    return text;
  };
  std::string text;
  for (const Line& line : lines_of(graph)) {
    std::string head = line.in_prelude ? "prelude " : "";
    if (!line.outputs.empty()) head += list(line.outputs, true) + " = ";
    head += line.operation;
    if (!line.inputs.empty()) head += "(" + list(line.inputs, false) + ")";
    const std::string comment = line.scope.empty() ? "" : "  # " + line.scope;
    text += fmt::format("{}{}{}{}\n", head, line.attributes, comment, line.payload);
  }
  return text;
}

std::string to_dot(const Graph& graph) {
  std::string text = "digraph tandem {\n  node [shape=box, fontname=\"monospace\"];\n";
  std::unordered_map<ValueId, size_t> definers;
  const std::vector<Line> lines = lines_of(graph);
  for (size_t i = 0; i < lines.size(); ++i) {
    const Line& line = lines[i];
    const bool is_edge_of_graph = line.inputs.empty() || line.outputs.empty();
    const std::string label = (line.scope.empty() ? "" : line.scope + "\n") + line.operation +
                              line.attributes + line.payload;
    text += fmt::format("  n{} [label=\"{}\"{}{}];\n", i, dot_escaped(label),
                        is_edge_of_graph ? ", style=rounded" : "",
                        line.in_prelude ? ", style=dashed" : "");
    for (const ValueId input : line.inputs) {
      text +=
          fmt::format("  n{} -> n{} [label=\"{}\"];\n", definers[input], i, graph.values.at(input));
    }
    for (const ValueId output : line.outputs) definers[output] = i;
  }
  return text + "}\n";
}

}  // namespace tandem
