// What a Variable was in release 1.0, whose importer gave an ONNX model other Variables. With it,
// that release's files still load.
#pragma once

#include "tandem/models/nn/module.h"

namespace tandem::detail {

/// One of the Variables that the release gave the model.
struct Former {
  std::string name;
  int64_t number = -1;  ///< Its place among the parameters, if it was one.
};

/// A Variable of its own in the release, which the model now computes from another. If a file has
/// the two trained apart, what they differ by is kept, so that the outputs stay as they were.
struct TiedCopy {
  Former former;
  std::string offset_name;
  Shape shape;
  bool is_transposed;        ///< Or else it repeats the other along its first axis.
  Switch has_offset{false};  ///< Tells a trace that was made before the file was loaded.
  std::optional<Variable> offset = {};
};

/// Its names are those within the imported model.
struct Origin {
  std::string name;
  int64_t number = -1;                ///< Its place among the parameters, if it is one.
  std::optional<Former> former = {};  ///< Several Variables may have the same.
  Tensor constant = {};               ///< What stood in its place, if there was none.
  std::vector<TiedCopy> copies = {};
};

/// Null for most Variables. It lasts as long as the Variable.
Origin* origin_of(const Variable& variable);
void set_origin(const Variable& variable, Origin origin);

/// For `heir`, which takes the place of `variable` in a module's clone.
void inherit_origin(const Variable& variable, const Variable& heir);

/// The path of the imported model that `entry` lies in. Nothing if it has no origin.
std::optional<std::string> path_of_import(const nn::NamedVariable& entry);

/// Whether the release's name for a tied copy of `entry` lies within `part`. A checkpoint may have
/// it among the parts that its run froze.
bool has_copy_within(const nn::NamedVariable& entry, std::string_view part);

/// Adds the offsets of tied copies, as buffers.
std::vector<nn::NamedVariable> with_offsets(std::vector<nn::NamedVariable> state);

}  // namespace tandem::detail
