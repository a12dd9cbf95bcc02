#include "tandem/ops/suppression.h"

#include "tandem/ops/internal/rules.h"

namespace tandem {
namespace {

std::vector<Spec> suppression_shape(const Signature& call) {
  const Spec& boxes = call.inputs[0];
  const Spec& scores = call.inputs[1];
  if (scores.rank() != 3 || boxes.shape() != Shape{scores.shape()[0], scores.shape()[1], 4}) {
    fail("non_max_suppression: got {} and {}; pass boxes [N,B,4] and scores [N,B,classes]", boxes,
         scores);
  }
  if (scores.shape()[1] * scores.shape()[2] > INT32_MAX)
    fail("non_max_suppression: {} has over 2^31 scores for an image; pass fewer", scores);
  return {Spec(i64, {scores.shape()[0], call.attrs.as<SuppressionOptions>().max_detections},
               boxes.device())};
}

}  // namespace

constinit const Op ops::non_max_suppression{
    .name = "non_max_suppression",
    .attribute_names = "score:real iou:real most",
    .shape = suppression_shape,
    .sample = {"boxes scores", [](const Op&, const TensorList& x) {
                 return tandem::non_max_suppression(x[0], x[1]);
               }}};

Tensor non_max_suppression(const Tensor& boxes, const Tensor& scores,
                           const SuppressionOptions& options) {
  return apply(ops::non_max_suppression,
               {contiguous(cast(boxes, f32)), contiguous(cast(scores, f32))}, Attrs::of(options));
}

OpList families::suppressions() { return {&ops::non_max_suppression}; }

}  // namespace tandem
