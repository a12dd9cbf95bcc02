#include "tandem/graph/internal/planner.h"

#include <filesystem>
#include <fstream>
#include <random>

#include "tandem/tests/support/checks.h"

TEST_CASE("planned buffers never overlap while they are live") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    // The last is crowded enough for its small buffers to be placed apart.
    const bool is_crowded = trial == 99;
    std::vector<td::Lifetime> buffers(is_crowded ? 2600 : random() % 60);
    for (td::Lifetime& buffer : buffers) {
      const auto first = static_cast<int>(random() % 40);
      buffer = {static_cast<int64_t>(random() % (is_crowded ? 1100 : 100)), first,
                first + static_cast<int>(random() % 12)};
    }
    const td::MemoryPlan plan = td::plan_memory(buffers);
    CHECK(plan.bytes >= td::memory_bound(buffers));
    int faults = 0;
    for (size_t i = 0; i < buffers.size(); ++i) {
      faults += static_cast<int>(plan.offsets[i] + buffers[i].bytes > plan.bytes);
      for (size_t j = 0; j < i; ++j) {
        const bool live_together =
            buffers[i].first <= buffers[j].last && buffers[j].first <= buffers[i].last;
        const int64_t shared =
            std::min(plan.offsets[i] + buffers[i].bytes, plan.offsets[j] + buffers[j].bytes) -
            std::max(plan.offsets[i], plan.offsets[j]);
        faults += static_cast<int>(live_together && shared > 0);
      }
    }
    CHECK(faults == 0);
  }
  CHECK(td::memory_bound(std::vector<td::Lifetime>{{4, 0, 1}, {2, 1, 2}, {5, 2, 3}}) == 7);
}

TEST_CASE("the zoo's arenas are within 2% of their bound") {
  const td::nn::ShapesOnly shapes_only;
  for (const char* name : {"mlp", "cnn", "resnet18", "resnet50-v1.5", "vgg16", "mobilenet",
                           "inceptionv3", "resnet50", "densenet121"}) {
    const td::zoo::ModelInfo& info = *td::zoo::find_model(name);
    const td::nn::AnyModule model = info.make(info.size);
    const td::nn::SGD sgd(model.parameters(), 0.01);
    const auto step = td::trace([&](const Tensor& x) {
      if (!model.is_training()) return model(x);
      td::Tape tape;
      Tensor loss = td::cross_entropy(model(x), td::tensor({0, 1}));
      sgd.minimize(tape, loss);
      return loss;
    });
    for (const bool training : {false, true}) {
      INFO(info.name, " training: ", training);
      model.train(training);
      step.prepare(Shape{2, info.size.channels, info.size.image.height, info.size.image.width});
      CHECK(step.stats().plan.arena_bytes * 50 <= step.stats().plan.arena_bound_bytes * 51);
    }
  }
}

TEST_CASE("the search brings minimalloc's hard cases near their bound") {
  const std::filesystem::path folder =
      std::filesystem::path(TANDEM_SOURCE_DIR) / "../shared/data/minimalloc";
  if (!std::filesystem::exists(folder)) {
    MESSAGE("skipped: google/minimalloc's challenging cases are not at ", folder.string());
    return;
  }
  for (char name = 'A'; name <= 'K'; ++name) {
    std::ifstream file(folder / (name + std::string(".csv")));
    std::string heading;
    file >> heading;
    std::vector<td::Lifetime> buffers;
    td::Lifetime buffer{};
    char comma = 0;
    for (int id = 0;
         file >> id >> comma >> buffer.first >> comma >> buffer.last >> comma >> buffer.bytes;)
      buffers.push_back({buffer.bytes, buffer.first, buffer.last - 1});
    REQUIRE(buffers.size() > 100);
    // Each fits in 2^20. Largest first needs at least 1.28 times that.
    CHECK(static_cast<double>(td::plan_memory(buffers).bytes) / (1 << 20) <= 1.2);
  }
}
