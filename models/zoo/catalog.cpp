#include "tandem/models/zoo/catalog.h"

#include <cctype>

#include "tandem/models/zoo/resnet.h"
#include "tandem/models/zoo/small.h"

namespace tandem::zoo {
namespace {

using nn::AnyModule;

// That of timm's "a1" ResNet weights.
constexpr Preprocessing imagenet{0.95, {0.485F, 0.456F, 0.406F}, {0.229F, 0.224F, 0.225F}};

constexpr auto catalog = std::to_array<ModelInfo>({
    {"mlp",
     "two dense layers",
     1,
     28,
     10,
     {},
     [](int64_t classes, Size2d image) -> AnyModule { return mlp(classes, image); }},
    {"cnn",
     "two convolutions and two dense layers",
     1,
     28,
     10,
     {},
     [](int64_t classes, Size2d image) -> AnyModule { return cnn(classes, image); }},
    {"resnet18", "torchvision's ResNet-18", 3, 224, 1000, imagenet,
     [](int64_t classes, Size2d) -> AnyModule { return resnet18(classes); }},
    {"resnet50-v1.5", "torchvision's ResNet-50", 3, 224, 1000, imagenet,
     [](int64_t classes, Size2d) -> AnyModule { return resnet50_v1_5(classes); }},
});

}  // namespace

std::span<const ModelInfo> models() { return catalog; }

const ModelInfo* find_model(std::string_view name) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  for (const ModelInfo& model : catalog) {
    if (std::ranges::equal(model.name, name, {}, lower, lower)) return &model;
  }
  return nullptr;
}

}  // namespace tandem::zoo
