#include <ostream>

#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/transfer.h"
#include "tandem/runtime/tensor.h"

namespace tandem {
namespace {

constexpr int64_t most_elements_shown_whole = 200;
constexpr int64_t edge_items = 3;

std::string element_text(const Tensor& tensor, int64_t offset) {
  return visit_dtype(tensor.dtype(), [&]<class T>() {
    const T value = static_cast<const T*>(tensor.data())[offset];
    if constexpr (std::is_integral_v<T>) {
      return fmt::format("{}", value);
    } else {
      return fmt::format("{:.6g}", static_cast<double>(value));
    }
  });
}

std::string axis_text(const Tensor& tensor, int axis, int64_t offset) {
  if (axis == tensor.rank()) return element_text(tensor, offset);
  const int64_t size = tensor.shape()[axis];
  const bool abbreviate = tensor.numel() > most_elements_shown_whole && size > 2 * edge_items;
  const std::string separator =
      axis + 1 == tensor.rank() ? ", " : ",\n" + std::string(axis + 1, ' ');
  std::string text = "[";
  for (int64_t i = 0; i < size; ++i) {
    if (i != 0) text += separator;
    if (abbreviate && i == edge_items) {
      text += "..." + separator;
      i = size - edge_items;
    }
    text += axis_text(tensor, axis + 1, offset + (i * tensor.strides()[axis]));
  }
  return text + "]";
}

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  const std::string spec = to_string(tensor.spec()) +
                           (tensor.device().is_cpu() ? "" : " on " + to_string(tensor.device()));
  if (tensor.impl().storage == detail::Storage::traced) return spec + " (traced)";
  if (tensor.impl().storage == detail::Storage::shapes_only) return spec + " (no values)";
  if (tensor.numel() == 0) return spec + " []";
  return spec + (tensor.rank() > 1 ? "\n" : " ") + axis_text(detail::copy_to(tensor, cpu()), 0, 0);
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << to_string(dtype); }
std::ostream& operator<<(std::ostream& stream, Device device) {
  return stream << to_string(device);
}
std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  return stream << to_string(dims);
}
std::ostream& operator<<(std::ostream& stream, const Spec& spec) {
  return stream << to_string(spec);
}
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  return stream << to_string(tensor);
}

}  // namespace tandem
