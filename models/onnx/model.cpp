#include "tandem/models/onnx/model.h"

namespace tandem {

OnnxModel::ByName OnnxModel::forward(const ByName& named) const {
  std::vector<Tensor> listed;
  std::string required;
  std::string optional;
  size_t known = 0;
  bool lacks_one = false;
  for (const OnnxValue& input : all_inputs()) {
    const bool is_given = named.contains(input.name);
    listed.push_back(is_given ? named.at(input.name) : Tensor());
    known += is_given ? 1 : 0;
    lacks_one |= !is_given && !input.has_default;
    (input.has_default ? optional : required) += " '" + input.name + "'";
  }
  if (lacks_one || known != named.size()) {
    throw Error("OnnxModel: pass exactly the inputs" + required +
                (optional.empty() ? "" : ", and any of" + optional));
  }
  ByName results;
  size_t index = 0;
  for (const Tensor& result : forward(listed)) results[outputs()[index++].name] = result;
  return results;
}

}  // namespace tandem
