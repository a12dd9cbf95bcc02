// A hand-written loop with what td::fit uses: a dataset of our own, a loader, f16 with loss
// scaling, clipping, and a TensorBoard log in the folder given.
#include <tandem/tandem.h>

#include <iostream>

namespace td = tandem;

namespace {

// Points on a sine wave, with fresh noise in every epoch.
struct Wave : td::Dataset {
  int64_t size() const override { return 1000; }
  td::Sample sample(int64_t index, const td::Generator& random) const override {
    const td::Tensor x = td::full({1}, (static_cast<double>(index) - 500) / 200);
    return {x, td::sin(x) + 0.05 * td::randn({1}, td::f32, random)};
  }
};

}  // namespace

int main(int argc, char** argv) {
  const td::nn::Sequential model{td::nn::Linear(1, 32), td::nn::GELU(), td::nn::Linear(32, 1)};
  const td::nn::AdamW optimizer(model.parameters(), 0.01);
  const td::nn::LossScaler scaler;

  const auto step = td::trace([&](const td::Tensor& x, const td::Tensor& y) {
    const td::Autocast precision(td::f16);
    td::UndoLog undo;
    td::Tape tape;
    td::Tensor loss = td::mse_loss(model(x), y);
    const auto [gradients, are_finite] =
        scaler.unscale(optimizer.gradients(tape, scaler.scale(loss)));
    optimizer.step(td::nn::clip_grad_norm(gradients, 1));
    scaler.update(are_finite, undo);
    return loss;
  });

  const Wave data;
  td::TensorBoardWriter log(argc > 1 ? argv[1] : "logs");
  td::Loader loader(data, {.batch = 50, .epochs = 30});
  double loss = 0;
  for (int64_t steps = 1; const std::optional<td::Sample> batch = loader.next(); ++steps) {
    loss = step(batch->input, batch->target).item<double>();
    log.scalar("loss", loss, steps);
  }

  std::cout << "last loss " << loss << '\n';
  return loss < 0.02 ? 0 : 1;
}
