// Published ResNet-18 weights on a picture.
#include <tandem/models/data/image.h>
#include <tandem/tandem.h>

#include <iostream>

namespace td = tandem;

namespace {

td::zoo::ResNet load_resnet18(const char* path) {
  const td::nn::ShapesOnly skip_random_weights;
  td::zoo::ResNet model = td::zoo::resnet18();
  td::load_weights(model, path);
  model.eval();
  return model;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: classify WEIGHTS.safetensors PICTURE\n";
    return 2;
  }
  try {
    const td::zoo::ModelInfo& info = *td::zoo::find_model("resnet18");
    const td::Tensor image = td::preprocess_image(td::load_image(argv[2]), info.size.channels,
                                                  info.size.image, info.preprocessing);
    std::cout << "class " << td::argmax(load_resnet18(argv[1])(image)).item<int>() << '\n';
  } catch (const td::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
