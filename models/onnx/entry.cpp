#include "tandem/models/onnx/internal/entry.h"

const tandem::detail::OnnxEntry* tandem_onnx_entry() {
  static constexpr tandem::detail::OnnxEntry entry{tandem::load_onnx, tandem::detail::export_flat};
  return &entry;
}
