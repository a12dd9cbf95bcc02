#include "tandem/graph/passes/passes.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/transfer.h"

namespace tandem::passes {

void place_on_one_device(Graph& graph) {
  Device device = cpu();
  for (const Spec& value : graph.values) {
    if (!device.is_cpu() && !value.device().is_cpu() && value.device() != device) {
      fail("trace: the function uses both {} and {}; trace one function for each",
           to_string(device), to_string(value.device()));
    }
    if (!value.device().is_cpu()) device = value.device();
  }
  if (device.is_cpu()) return;
  for (Spec& value : graph.values) value = value.on(device);
  for (Graph::Constant& constant : graph.constants)
    constant.tensor = detail::copy_to(constant.tensor, device);
  for (Node& node : graph.nodes) {
    if (node.op != &ops::transfer) continue;
    node.op = &ops::copy;
    node.attrs = graph.values[node.outputs[0]].memory_order();
  }
}

}  // namespace tandem::passes
