#include "tandem/models/zoo/catalog.h"

#include <cctype>
#include <charconv>

#include "tandem/models/io/safetensors.h"
#include "tandem/models/zoo/resnet.h"
#include "tandem/models/zoo/small.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::zoo {
namespace {

using nn::AnyModule;

// That of timm's "a1" ResNet weights.
constexpr Preprocessing imagenet{0.95, {0.485F, 0.456F, 0.406F}, {0.229F, 0.224F, 0.225F}};

constexpr ModelSize digits{1, 28, 10};
constexpr ModelSize photos{3, 224, 1000};

// clang-format off
constexpr auto catalog = std::to_array<ModelInfo>({
    {"mlp", "two dense layers", digits, {}, "3",
     [](const ModelSize& size) -> AnyModule { return mlp(size.classes, size.image, size.channels); }},
    {"cnn", "two convolutions and two dense layers", digits, {}, "12",
     [](const ModelSize& size) -> AnyModule { return cnn(size.classes, size.image, size.channels); }},
    {"resnet18", "torchvision's ResNet-18", photos, imagenet, "fc",
     [](const ModelSize& size) -> AnyModule { return resnet18(size.classes); }},
    {"resnet50-v1.5", "torchvision's ResNet-50", photos, imagenet, "fc",
     [](const ModelSize& size) -> AnyModule { return resnet50_v1_5(size.classes); }},
});
// clang-format on

}  // namespace

std::span<const ModelInfo> models() { return catalog; }

const ModelInfo* find_model(std::string_view name) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  for (const ModelInfo& model : catalog) {
    if (std::ranges::equal(model.name, name, {}, lower, lower)) return &model;
  }
  return nullptr;
}

ModelDescription describe(const ModelInfo& info, const ModelSize& size,
                          std::vector<std::string> class_names) {
  return {std::string(info.name),
          {{"channels", std::to_string(size.channels)},
           {"height", std::to_string(size.image.height)},
           {"width", std::to_string(size.image.width)},
           {"classes", std::to_string(size.classes)}},
          std::move(class_names)};
}

ModelSize stored_size(const ModelInfo& info, const std::filesystem::path& path) {
  const ModelDescription stored = read_description(path).value_or(ModelDescription());
  if (const ModelInfo* other = find_model(stored.model); other != nullptr && other != &info)
    fail("{}: is a checkpoint of {}, so its weights do not fit the model {}", path.string(),
         other->name, info.name);
  ModelSize size = info.size;
  const TensorFile file = peek_safetensors(path);
  const auto head = file.tensors.find(std::string(info.head) + ".weight");
  if (head != file.tensors.end() && head->second.rank() > 0) size.classes = head->second.size(0);
  const auto read = [&](const char* name, int64_t& value, int64_t most) {
    const auto found = stored.settings.find(name);
    if (found == stored.settings.end()) return;
    const std::string& text = found->second;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || *end != 0 || value < 1 || value > most)
      fail("{}: its setting {} is '{}', but must be 1 to {}", path.string(), name, text, most);
  };
  read("channels", size.channels, 3);
  read("height", size.image.height, max_image_side);
  read("width", size.image.width, max_image_side);
  if (!stored.class_names.empty() && std::ssize(stored.class_names) != size.classes) {
    fail("{}: has {} class name(s), but weights for {} classes; save it again", path.string(),
         stored.class_names.size(), size.classes);
  }
  return size;
}

}  // namespace tandem::zoo
