// What PyTorch's exporter notes in a file about the program that it came from.
#pragma once

#include "tandem/models/onnx/internal/document.h"

namespace tandem::onnx_format {

class TorchNotes {
 public:
  /// A parameter, a buffer or a constant tensor of the module.
  struct Member {
    std::string name;
    bool is_parameter;
  };

  /// It knows of nothing if the file has no such notes. `document` must outlive it.
  explicit TorchNotes(const Document& document);

  /// Null if there is none of that name.
  const Member* member(std::string_view name) const;
  /// The members that a node's `torch_call` takes, in order.
  std::vector<const Member*> arguments_of(std::string_view call) const;
  /// Whether the exporter computed this initializer, and from no parameter.
  bool is_folded_constant(const std::string& initializer) const;
  /// The members that the exporter computed this initializer from.
  std::vector<const Member*> sources_of(const std::string& initializer) const;
  /// Whether the exporter computed this initializer from one member, and only by moving or
  /// repeating its numbers.
  bool is_rearranged(const std::string& initializer) const;
  /// The parameters that do not show in the file: as an initializer, a source of one, or an
  /// argument.
  const std::vector<std::string>& dropped() const { return dropped_; }
  bool is_empty() const { return by_name_.empty(); }

 private:
  /// The names of all the values that the exporter computed this initializer from.
  std::vector<std::string_view> history_of(const std::string& initializer) const;

  const Document& document_;
  std::map<std::string, Member, std::less<>> by_name_;
  std::map<std::string, const Member*, std::less<>> by_placeholder_;
  std::vector<std::string> dropped_;
};

}  // namespace tandem::onnx_format
