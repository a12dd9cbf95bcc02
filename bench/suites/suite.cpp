#include "tandem/bench/suites/suite.h"

#include "tandem/bench/support/terminal.h"
#include "tandem/runtime/internal/clock.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

std::string duration_text(double seconds) {
  if (seconds < 120) return fmt::format("{:.0f} s", std::max(seconds, 1.0));
  if (seconds < 7200) return fmt::format("{:.0f} minutes", seconds / 60);
  return fmt::format("{:.1f} hours", seconds / 3600);
}

}  // namespace

double seconds_of(const std::function<void()>& work) {
  sync();
  const double start = detail::steady_seconds();
  work();
  sync();
  return detail::steady_seconds() - start;
}

Pace pace_of(const nn::AnyModule& model, Size2d image) {
  const int64_t batch = default_device().is_cpu() ? 2 : 16;  // A smaller one leaves a GPU idle.
  const nn::AnyModule copy = model.clone();
  const Tensor images = random_images(batch, image, false, 0);
  const auto per_image = [&](bool trains, const std::function<void()>& work) {
    copy.train(trains);
    work();
    return seconds_of(work) / static_cast<double>(batch);
  };
  const nn::SGD sgd(copy.parameters(), 0);
  return {per_image(false, [&] { copy(images); }), per_image(true, [&] {
            Tape tape;
            sgd.minimize(tape, mean(cast(copy(images), f32)));
          })};
}

void announce(const SuiteSizes& sizes, double seconds) {
  note("This will take about {}. {}", duration_text(seconds),
       sizes.is_quick ? "--quick shrinks the published sizes to end within two minutes, so "
                        "these times do not compare with published ones."
                      : "--quick runs smaller sizes within two minutes.");
}

Tensor random_images(int64_t batch, Size2d image, bool is_nhwc, uint64_t seed) {
  const Tensor images = rand({batch, 3, image.height, image.width}, f32, Generator(~seed));
  return is_nhwc ? contiguous(transpose(images, {0, 2, 3, 1})) : images;
}

Size2d image_size_for(const zoo::ModelInfo& info, const SuiteSizes& sizes, int64_t quick_side) {
  return sizes.image_size.value_or(sizes.is_quick ? quick_side : info.size.image);
}

nn::AnyModule random_model(const zoo::ModelInfo& info, Size2d image, const Execution& execution) {
  return detail::make_model([&] { return info.make({3, image, info.size.classes}); },
                            first_weights("", execution));
}

}  // namespace tandem::bench
