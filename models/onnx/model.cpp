#include "tandem/models/onnx/model.h"

namespace tandem {

OnnxModel::ByName OnnxModel::forward(const ByName& named) const {
  std::vector<Tensor> listed;
  std::string names;
  for (const OnnxValue& input : inputs()) {
    if (named.contains(input.name)) listed.push_back(named.at(input.name));
    names += " '" + input.name + "'";
  }
  if (listed.size() != inputs().size() || named.size() != listed.size())
    throw Error("OnnxModel: pass exactly the inputs" + names);
  ByName results;
  size_t index = 0;
  for (const Tensor& result : forward(listed)) results[outputs()[index++].name] = result;
  return results;
}

}  // namespace tandem
