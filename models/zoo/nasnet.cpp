// NASNet-A (Zoph et al., 2017). A cell reads the outputs of the two cells before it.
#include "tandem/models/zoo/classifiers.h"
#include "tandem/models/zoo/internal/notation.h"
#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/join.h"
#include "tandem/ops/view.h"

namespace tandem::zoo {
namespace {

using namespace notation;
using nn::AnyModule;

Layer slow_norm() { return norm({.eps = keras_norm.eps, .momentum = 0.0003}); }

Layer projection(int64_t width) { return chain({relu(), conv(width, 1), slow_norm()}); }

// Halves the side, and keeps both the even pixels and the odd ones.
Layer halving_projection(int64_t width) {
  const Layer shifted = mapped([](const Tensor& x) {
    return pad(slice(slice(x, 2, 1, x.size(2)), 3, 1, x.size(3)), {{0, 0}, {0, 0}, {0, 1}, {0, 1}});
  });
  const Layer half = conv(width / 2, 1, {.stride = 2});
  return chain({relu(), joined({half, chain({shifted, half})}), slow_norm()});
}

Tensor average(const Tensor& x) { return avg_pool2d(x, 3, {1, 1, false}); }

// What is known of a cell's input before it runs.
struct Extent {
  int64_t channels;
  int halvings;
};

struct Cell : nn::Module<Cell> {
  Cell(bool reduces, int64_t width, Extent x, std::optional<Extent> p)
      : reduces(reduces),
        adjust(build(p && p->halvings != x.halvings ? halving_projection(width)
                     : p && p->channels != width    ? projection(width)
                                                    : identity(),
                     p.value_or(x).channels)),
        project(build(projection(width), x.channels)) {
    const auto add = [&](int64_t channels, int64_t kernel, int64_t stride) {
      convs.push_back(build(chain({relu(), separable(width, kernel, stride), slow_norm(), relu(),
                                   separable(width, kernel), slow_norm()}),
                            channels));
    };
    if (reduces) {
      add(width, 5, 2);
      for (const int64_t kernel : {7, 7, 5}) add(p ? width : x.channels, kernel, 2);
      add(width, 3, 1);
    } else {
      for (const int64_t kernel : {5, 3, 5, 3, 3}) add(width, kernel, 1);
    }
  }

  void members(nn::Members& m) {
    m("adjust", adjust);
    m("project", project);
    m("convs", convs);
  }

  Tensor forward(const Tensor& x, const Tensor& previous) const {
    const Tensor p = adjust(previous);
    const Tensor h = project(x);
    return reduces ? reduction(h, p) : normal(h, p);
  }

  Tensor normal(const Tensor& h, const Tensor& p) const {
    return concat({p, convs[0](h) + convs[1](p), convs[2](p) + convs[3](p), average(h) + p,
                   average(p) * 2, convs[4](h) + h},
                  1);
  }

  Tensor reduction(const Tensor& h, const Tensor& p) const {
    const auto [top, bottom, left, right] = same_padding({h.size(2), h.size(3)}, 3, 2);
    // These zeros take part in the pools.
    const Tensor padded = pad(h, {{0, 0}, {0, 0}, {top, bottom}, {left, right}});
    const Tensor largest = max_pool2d(padded, 3, {.stride = 2});
    const Tensor a = convs[0](h) + convs[1](p);
    const Tensor b = largest + convs[2](p);
    return concat({b, avg_pool2d(padded, 3, {.stride = 2}) + convs[3](p), b + average(a),
                   convs[4](a) + largest},
                  1);
  }

  bool reduces;
  bool replaces_previous = true;
  AnyModule adjust, project;
  std::vector<AnyModule> convs;
};

struct Cells : nn::Module<Cells> {
  Cells(int64_t& channels, int64_t width, int repeats, bool skips_reductions) {
    Extent x{channels, 0};
    std::optional<Extent> p;
    const auto add = [&](bool reduces, int64_t own_width, bool replaces_previous = true) {
      cells.emplace_back(reduces, own_width, x, p).replaces_previous = replaces_previous;
      if (replaces_previous) p = x;
      x = {own_width * (reduces ? 4 : 6), x.halvings + (reduces ? 1 : 0)};
    };
    add(true, width / 4);
    add(true, width / 2);
    for (const int64_t factor : {1, 2, 4}) {
      if (factor > 1) add(true, width * factor, !skips_reductions);
      for (int i = 0; i < repeats; ++i) add(false, width * factor);
    }
    channels = x.channels;
  }

  void members(nn::Members& m) { m("", cells); }

  Tensor forward(Tensor x) const {
    Tensor previous = x;
    for (const Cell& cell : cells) {
      const Tensor input = std::exchange(x, cell(x, previous));
      if (cell.replaces_previous) previous = input;
    }
    return x;
  }

  std::vector<Cell> cells;
};

AnyModule nasnet(int64_t stem, int64_t width, int repeats, bool skips_reductions, int64_t classes) {
  const Layer cells{[=](int64_t& channels) -> AnyModule {
    return Cells(channels, width, repeats, skips_reductions);
  }};
  return classifier(chain({conv(stem, 3, {2, valid}), slow_norm(), cells, relu()}), classes);
}

}  // namespace

AnyModule nasnet_mobile(int64_t classes) { return nasnet(32, 44, 4, false, classes); }

AnyModule nasnet_large(int64_t classes) { return nasnet(96, 168, 6, true, classes); }

}  // namespace tandem::zoo
