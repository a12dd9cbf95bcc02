// Times what tests cannot check without a clock: compiling large graphs, and sharing the machine.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <functional>
#include <string_view>

#include "tandem/tandem.h"

namespace td = tandem;
using td::Tensor;

namespace {

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void require_close(const Tensor& actual, const Tensor& expected) {
  const Tensor error = td::max(td::abs(actual - expected)) / (td::max(td::abs(expected)) + 1e-30);
  if (!(error.item<double>() < 1e-3)) throw td::Error("a result differs from eager's");
}

// The first call, which traces, compiles and runs. The best of three.
template <class Function>
double first_call_seconds(const Function& function, const Tensor& x) {
  double best = 1e9;
  Tensor result;
  for (int trial = 0; trial < 3; ++trial) {
    const auto traced = td::trace(function);
    best = std::min(best, seconds_of([&] { result = traced(x); }));
  }
  require_close(result, function(x));
  return best;
}

double unrolled_gradient(int steps, int64_t rows, bool sizes_vary) {
  const td::Variable w(td::randn({16, 16}) * 0.1);
  return first_call_seconds(
      [&](const Tensor& x) {
        td::Tape tape;
        Tensor y = x;
        for (int step = 0; step < steps; ++step) {
          y = td::tanh(td::matmul(y, w) + x);
          if (sizes_vary) y = y * td::mean(td::sigmoid(td::slice(y, 0, step % rows, rows)));
        }
        return tape.gradient(td::sum(y), w);
      },
      td::randn({rows, 16}));
}

double long_concat(int pieces, bool with_gradient) {
  return first_call_seconds(
      [&](const Tensor& x) {
        td::Tape tape;
        if (with_gradient) tape.watch(x);
        std::vector<Tensor> list;
        list.reserve(pieces);
        for (int i = 0; i < pieces; ++i) list.push_back(td::sin(x * i));
        const Tensor whole = td::concat(list);
        return with_gradient ? tape.gradient(td::sum(whole), x) : whole;
      },
      td::randn({32, 16}));
}

void scaling() {
  const auto row = [](const char* name, int size, const std::function<double(int)>& time) {
    const double small = time(size);
    const double large = time(10 * size);
    std::printf("%-34s %6d: %6.3f s, ten times that: %6.3f s, %4.1fx\n", name, size, small, large,
                large / small);
  };
  for (const int steps : {160, 1600}) {
    row("unrolled gradient on [2,16]", steps, [](int n) { return unrolled_gradient(n, 2, false); });
    row("unrolled gradient on [32,16]", steps,
        [](int n) { return unrolled_gradient(n, 32, false); });
    row("the same with sizes that vary", steps,
        [](int n) { return unrolled_gradient(n, 32, true); });
  }
  row("concat", 4000, [](int n) { return long_concat(n, false); });
  row("concat and its gradient", 4000, [](int n) { return long_concat(n, true); });
}

// Another process, which spins for as long as this lives.
class Spinner {
 public:
  Spinner() : parent_(getpid()), child_(fork()) {
    if (child_ < 0) throw td::Error("cannot start the spinning process");
    if (child_ != 0) return;
    while (getppid() == parent_) {
      for (volatile int i = 0; i < 10'000'000;) i = i + 1;
    }
    _exit(0);
  }
  ~Spinner() {
    kill(child_, SIGKILL);
    waitpid(child_, nullptr, 0);
  }
  Spinner(const Spinner&) = delete;
  Spinner& operator=(const Spinner&) = delete;

 private:
  pid_t parent_, child_;
};

void busy_core() {
  const td::zoo::ResNet model = td::zoo::resnet18();
  model.eval();
  const Tensor image = td::randn({1, 3, 224, 224});
  const Tensor expected = model(image);
  const Spinner spinner;
  for (const td::Mode mode : {td::Mode::eager, td::Mode::graph}) {
    const auto infer = td::trace(model, mode);
    std::array<std::vector<double>, 2> times;
    for (int turn = 0; turn < 20; ++turn) {
      td::set_num_threads(1 + (turn % 2));
      require_close(infer(image), expected);
      for (int call = 0; call < 30; ++call)
        times[turn % 2].push_back(1e3 * seconds_of([&] { infer(image); }));
    }
    for (std::vector<double>& list : times) std::ranges::sort(list);
    std::printf(
        "resnet18, %s: median %.1f ms on one thread, %.1f on two; p99 %.1f and %.1f, %.2fx\n",
        to_string(mode).c_str(), times[0][150], times[1][150], times[0][296], times[1][296],
        times[1][296] / times[0][296]);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view name = argc == 2 ? argv[1] : "";
  if (name != "scaling" && name != "busy-core") throw td::Error("usage: stress scaling|busy-core");
  (name == "scaling" ? scaling : busy_core)();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
