#include "tandem/models/zoo/catalog.h"

#include <cctype>
#include <charconv>

#include "tandem/models/io/internal/state.h"
#include "tandem/models/zoo/classifiers.h"
#include "tandem/models/zoo/densenet.h"
#include "tandem/models/zoo/internal/limits.h"
#include "tandem/models/zoo/resnet.h"
#include "tandem/models/zoo/small.h"
#include "tandem/models/zoo/yolo.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::zoo {
namespace {

using nn::AnyModule;

// That of timm's "a1" ResNet weights.
constexpr Preprocessing imagenet{0.95, {0.485F, 0.456F, 0.406F}, {0.229F, 0.224F, 0.225F}};

constexpr Preprocessing usual_imagenet{0.875, imagenet.mean, imagenet.stddev};
constexpr Preprocessing signed_unit{0.875, {0.5F, 0.5F, 0.5F}, {0.5F, 0.5F, 0.5F}};

constexpr ModelSize digits{1, 28, 10};
constexpr ModelSize photos{3, 224, 1000};
constexpr ModelSize large_photos{3, 299, 1000};
constexpr ModelSize scenes{3, 416, 80};

template <auto Make>
AnyModule of_classes(const ModelSize& size) {
  return Make(size.classes);
}

// clang-format off
constexpr auto catalog = std::to_array<ModelInfo>({
    {"mlp", "two dense layers", digits, {}, "3",
     [](const ModelSize& size) -> AnyModule { return mlp(size.classes, size.image, size.channels); }},
    {"cnn", "two convolutions and two dense layers", digits, {}, "12",
     [](const ModelSize& size) -> AnyModule { return cnn(size.classes, size.image, size.channels); }},
    {"vgg16", "VGG-16", photos, usual_imagenet, "classifier.6",
     [](const ModelSize& size) { return vgg16(size.classes, size.image); }},
    {"vgg19", "VGG-19", photos, usual_imagenet, "classifier.6",
     [](const ModelSize& size) { return vgg19(size.classes, size.image); }},
    {"resnet18", "torchvision's ResNet-18", photos, imagenet, "fc", of_classes<resnet18>},
    {"resnet50-v1.5", "torchvision's ResNet-50", photos, imagenet, "fc", of_classes<resnet50_v1_5>},
    {"resnet50", "Keras's ResNet-50", photos, usual_imagenet, "fc", of_classes<resnet50>},
    {"resnet152", "Keras's ResNet-152", photos, usual_imagenet, "fc", of_classes<resnet152>},
    {"resnet50-tf", "the ResNet-50 of TensorFlow's eager benchmark", photos, usual_imagenet, "fc",
     [](const ModelSize& size) -> AnyModule {
       return ResNet({.origin = ResNetOptions::Origin::tensorflow, .classes = size.classes}); }},
    {"mobilenet", "MobileNet, version 1", photos, signed_unit, "fc", of_classes<mobilenet>},
    {"densenet121", "Keras's DenseNet-121", photos, usual_imagenet, "classifier", of_classes<densenet121>},
    {"densenet161", "torchvision's DenseNet-161", photos, usual_imagenet, "classifier", of_classes<densenet161>},
    {"densenet169", "Keras's DenseNet-169", photos, usual_imagenet, "classifier", of_classes<densenet169>},
    {"densenet201", "Keras's DenseNet-201", photos, usual_imagenet, "classifier", of_classes<densenet201>},
    {"densenet121-tf", "the DenseNet of TensorFlow's eager benchmark", photos, usual_imagenet, "classifier",
     [](const ModelSize& size) -> AnyModule {
       return DenseNet({.output_classes = size.classes, .pool_initial = true}); }},
    {"xception", "Xception", large_photos, signed_unit, "fc", of_classes<xception>},
    {"inceptionv3", "Inception v3", large_photos, signed_unit, "fc", of_classes<inception_v3>},
    {"inceptionresnetv2", "Inception-ResNet v2", large_photos, signed_unit, "fc", of_classes<inception_resnet_v2>},
    {"nasnetmobile", "NASNet-A, 4 @ 1056", photos, signed_unit, "fc", of_classes<nasnet_mobile>},
    {"nasnetlarge", "NASNet-A, 6 @ 4032", {3, 331, 1000}, signed_unit, "fc", of_classes<nasnet_large>},
    {"yolov3", "YOLOv3's network, with three raw outputs", scenes, {}, "", of_classes<yolov3>},
    {"yolov3-tiny", "YOLOv3-tiny's network, with two raw outputs", scenes, {}, "", of_classes<yolov3_tiny>},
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
  const std::optional<Spec> head = detail::stored_spec(
      path, info.is_classifier() ? std::string(info.head) + ".weight" : "output_0.1.weight");
  if (head && head->rank() > 0)
    size.classes =
        info.is_classifier() ? head->shape()[0] : std::max<int64_t>((head->shape()[0] / 3) - 5, 1);
  if (size.classes < 1 || size.classes > max_classes)
    fail("{}: has weights for {} classes; a model has 1 to {}", path.string(), size.classes,
         max_classes);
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
