// The sums are taken in double, and the moments about a centre near each block's values. So nothing
// cancels where the mean is far larger than the spread, and the order of the terms all but never
// shows in an f32 result. That matters: a statistic that rounded differently would flip some ReLUs.
#include "tandem/ops/cpu/reduce/channel_totals.h"

#include <cmath>

#include "tandem/ops/internal/fusion.h"
#include "tandem/ops/norm.h"
#include "tandem/ops/reduce.h"
#include "tandem/runtime/internal/prepare.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/reduce/channel_totals.cpp"
#include "tandem/ops/cpu/stored_floats.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

// One block's part of the workspace, from some channel on.
struct Totals {
  Totals(const ChannelTotals& all, const Buffers& buffers, int64_t block, int64_t channel)
      : count(reinterpret_cast<double*>(buffers.workspace + all.workspace_offset +
                                        (block * all.block_bytes()))),
        centre(count + 8 + channel),
        first(centre + all.channels),
        second(first + all.channels) {}

  double *count, *centre, *first, *second;
};

// Where a pixel's values start, and those of their weights.
template <class Stored>
struct Pixel {
  const Stored* x;
  const Stored* g;
};

template <class D, class Stored>
HWY_INLINE hn::Vec<D> load_doubles(D d, const Stored* source) {
  if constexpr (std::is_same_v<Stored, double>) {
    return hn::LoadU(d, source);
  } else {
    return hn::PromoteTo(d, load_floats(hn::Rebind<float, D>(), source));
  }
}

// Adds to the sums of g and of g * (x - centre). Unless `IsWeighted`, g is x - centre.
template <bool IsWeighted, class D, class Stored, size_t Count>
HWY_INLINE void add_vector(D d, const std::array<Pixel<Stored>, Count>& pixels, int64_t c,
                           const Totals& to) {
  const auto centre = hn::LoadU(d, to.centre + c);
  auto sum = hn::LoadU(d, to.first + c);
  auto products = hn::LoadU(d, to.second + c);
#pragma GCC unroll 4
  for (const Pixel<Stored>& pixel : pixels) {
    const auto centred = hn::Sub(load_doubles(d, pixel.x + c), centre);
    const auto weight = IsWeighted ? load_doubles(d, pixel.g + c) : centred;
    sum = hn::MulAdd(weight, hn::Set(d, 1), sum);  // The adders are busy with the rest.
    products = hn::MulAdd(weight, centred, products);
  }
  hn::StoreU(sum, d, to.first + c);
  hn::StoreU(products, d, to.second + c);
}

template <bool IsWeighted, class Stored, size_t Count>
HWY_INLINE void add_pixels(const std::array<Pixel<Stored>, Count> pixels, int64_t channels,
                           const Totals to) {
  const hn::ScalableTag<double> wide;
  constexpr int64_t step = hn::MaxLanes(wide);
  int64_t c = 0;
  for (; c + step <= channels; c += step) add_vector<IsWeighted>(wide, pixels, c, to);
  for (; c < channels; ++c) add_vector<IsWeighted>(hn::CappedTag<double, 1>(), pixels, c, to);
}

// It reads from four far-apart places, as several streams draw more bandwidth than one.
template <bool IsWeighted>
HWY_INLINE void add_all(const auto& pixel, int64_t count, int64_t channels, const Totals& to) {
  const int64_t quarter = count / 4;
  for (int64_t i = 0; i < quarter; ++i) {
    add_pixels<IsWeighted>(std::array{pixel(i), pixel(quarter + i), pixel((2 * quarter) + i),
                                      pixel((3 * quarter) + i)},
                           channels, to);
  }
  for (int64_t i = 4 * quarter; i < count; ++i)
    add_pixels<IsWeighted>(std::array{pixel(i)}, channels, to);
}

// `pixel(i)` gives each of them, from the first of these columns on.
HWY_INLINE void add_block(const ChannelTotals& all, const Buffers& buffers, int64_t block,
                          const auto& pixel, int64_t count, Range columns) {
  using T = Computed<std::remove_cvref_t<decltype(*pixel(0).x)>>;
  const Totals to(all, buffers, block, columns.begin);
  if (columns.begin == 0) *to.count = static_cast<double>(count);
  for (double* totals : {to.centre, to.first, to.second}) std::fill_n(totals, columns.size, 0.0);
  if (all.op == &ops::channel_sums) {
    std::copy_n(buffers.in<T>(all.x_input + 1) + columns.begin, columns.size, to.centre);
    add_all<true>(pixel, count, columns.size, to);
    return;
  }
  const int64_t samples = std::min<int64_t>(count, std::is_same_v<T, double> ? 8 : 1);
  for (int64_t sample = 0; sample < samples; ++sample) {
    const auto* x = pixel(((2 * sample) + 1) * count / (2 * samples)).x;
    const double share = 1 / static_cast<double>(samples);
    for (int64_t c = 0; c < columns.size; ++c) to.centre[c] += static_cast<double>(x[c]) * share;
  }
  add_all<false>(pixel, count, columns.size, to);
}

void add_outputs(const ChannelTotals& all, const Buffers& buffers, int64_t block,
                 std::span<const int64_t> offsets, Range columns) {
  const float* g = buffers.out<float>() + columns.begin;
  const float* x =
      all.op == &ops::channel_sums ? buffers.in<float>(all.x_input) + columns.begin : g;
  const auto pixel = [&](int64_t i) {
    const int64_t at = offsets[i];
    return Pixel<float>{x + (all.x_pitch == all.channels ? at : at / all.channels * all.x_pitch),
                        g + at};
  };
  add_block(all, buffers, block, pixel, std::ssize(offsets), columns);
}

// Adds the later blocks' totals to the first's, about its centre.
void merge_blocks(const ChannelTotals& all, const Buffers& buffers, Range columns) {
  const Totals to(all, buffers, 0, columns.begin);
  const bool shares_centre = all.op == &ops::channel_sums;
  for (int64_t block = 1; block < all.blocks; ++block) {
    const Totals from(all, buffers, block, columns.begin);
    const double count = *from.count;
    if (count == 0) continue;
#pragma omp simd
    for (int64_t c = 0; c < columns.size; ++c) {
      const double apart = from.centre[c] - to.centre[c];
      const double gap = shares_centre ? 0 : apart;
      const double moved = from.first[c] + (count * gap);
      const double extra = gap * (from.first[c] + moved);
      to.second[c] += from.second[c] + (shares_centre ? 0 : extra);
      to.first[c] += moved;
    }
  }
}

// One channel's distances from a centre: their mean, and that of their squares.
struct Distances {
  double centre, mean, mean_square;
};

// For a channel whose sums are not finite.
template <class Stored>
Distances distances_from_mean(const Stored* x, int64_t rows, int64_t pitch) {
  const auto mean_of = [&](const auto& term) {
    double sum = 0;
    for (int64_t row = 0; row < rows; ++row) sum += term(x[row * pitch]);
    return sum / static_cast<double>(rows);
  };
  const double centre = mean_of([](double value) { return value; });
  return {centre, 0, mean_of([&](double value) { return (value - centre) * (value - centre); })};
}

template <class T>
void store_moments(void* const* outputs, int64_t channel, const Distances& from, double eps) {
  const T mean = static_cast<T>(from.centre + from.mean);
  const double variance = std::max(from.mean_square - (from.mean * from.mean), 0.0);
  // Far below the rounding of a normalised value, the excess would only show the sums' order.
  const double grain = static_cast<T>(std::sqrt(variance)) * std::numeric_limits<T>::epsilon() / 8;
  const double excess = mean - from.centre - from.mean;
  const double rounded = std::rint(excess / grain) * grain;
  const std::array<double, 4> results{mean, variance, std::isfinite(rounded) ? rounded + 0 : excess,
                                      1 / std::sqrt(variance + eps)};
  for (size_t i = 0; i < results.size(); ++i)
    static_cast<T*>(outputs[i])[channel] = static_cast<T>(results[i]);
}

template <class Stored>
void store_results(const ChannelTotals& all, const Buffers& buffers, const Stored* x) {
  using T = Computed<Stored>;
  constexpr int64_t unit = 16;
  const int64_t units = ceil_div(all.channels, unit);
  const int parts = useful_parts(all.parts, 8 * (all.blocks + 16) * all.channels, units);
  const auto count = static_cast<double>(all.pixels);
  const Totals totals(all, buffers, 0, 0);
  parallel_for(parts, units, [&](int64_t first, int64_t last, int) {
    const int64_t end = std::min(last * unit, all.channels);
    merge_blocks(all, buffers, {first * unit, end - (first * unit)});
    for (int64_t c = first * unit; c < end; ++c) {
      if (all.op == &ops::channel_sums) {
        buffers.out<T>(all.first_output)[c] = static_cast<T>(totals.first[c]);
        buffers.out<T>(all.first_output + 1)[c] = static_cast<T>(totals.second[c]);
        continue;
      }
      const bool is_finite = std::isfinite(totals.second[c]);
      const Distances from =
          is_finite ? Distances{totals.centre[c], totals.first[c] / count, totals.second[c] / count}
                    : distances_from_mean(x + c, all.pixels, all.x_pitch);
      if (all.op == &ops::sum) {
        buffers.out<T>(all.first_output)[c] =
            static_cast<T>((from.centre * count) + (is_finite ? totals.first[c] : 0));
      } else {
        store_moments<T>(buffers.outputs + all.first_output, c, from, all.eps);
      }
    }
  });
}

void finish_outputs(const ChannelTotals& all, const Buffers& buffers) {
  store_results(all, buffers, buffers.out<float>());
}

template <class Stored>
void add_inputs(const ChannelTotals& all, const Buffers& buffers, int64_t g_pitch, int block,
                Range rows) {
  const auto pixel = [&](int64_t i) {
    return Pixel<Stored>{buffers.in<Stored>(all.x_input) + ((rows.begin + i) * all.x_pitch),
                         buffers.in<Stored>(0) + ((rows.begin + i) * g_pitch)};
  };
  add_block(all, buffers, block, pixel, rows.size, {0, all.channels});
}

KernelPtr prepare_alone(const KernelRequest& request) {
  const Spec& g = request.inputs[0];
  const ChannelTotals all(request,
                          useful_parts(request.threads, g.numel(), g.numel() / g.shape()[1]));
  return visit_stored_float(g.dtype(), [&]<class Stored>() {
    const auto body = [all, g_pitch = pixel_pitch(g)](const Buffers& buffers) {
      parallel_each(static_cast<int>(all.blocks), all.blocks, [&](int64_t block) {
        const int64_t begin = all.pixels * block / all.blocks;
        add_inputs<Stored>(all, buffers, g_pitch, static_cast<int>(block),
                           {begin, (all.pixels * (block + 1) / all.blocks) - begin});
      });
      store_results(all, buffers, buffers.in<Stored>(0));
    };
    return make_kernel(body, all.blocks * all.block_bytes());
  });
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
namespace {

using Reduction = detail::Fusion::Reduction;

const Reduction* reduction_of(const KernelRequest& request) {
  const auto* fusion = request.attrs.find<detail::Fusion>();
  return fusion != nullptr && fusion->reduction ? &*fusion->reduction : nullptr;
}

}  // namespace

ChannelTotals::ChannelTotals(const KernelRequest& request, int64_t blocks)
    : op(&request.op),
      eps(op == &ops::channel_moments ? request.attrs.as<NormAttrs>().eps : 0),
      pixels(request.inputs[0].numel() / request.inputs[0].shape()[1]),
      channels(request.inputs[0].shape()[1]),
      blocks(blocks),
      parts(request.threads),
      x_input(op == &ops::channel_sums ? 1 : 0) {
  x_pitch = pixel_pitch(request.inputs[x_input]);
}

ChannelTotals::ChannelTotals(const KernelRequest& convolution, int64_t blocks,
                             int64_t& workspace_bytes) {
  const Reduction* reduction = reduction_of(convolution);
  if (reduction == nullptr) return;
  const std::vector<Spec> inputs =
      reduction->input_specs(convolution.outputs[0], convolution.inputs);
  *this = {{*reduction->op, inputs, {}, reduction->attrs, convolution.threads, {}}, blocks};
  x_input = static_cast<int>(reduction->first_input);
  first_output = 1;
  workspace_offset = round_up(workspace_bytes, 64);
  workspace_bytes = workspace_offset + (blocks * block_bytes());
}

int64_t ChannelTotals::block_bytes() const {
  return round_up((8 + (3 * channels)) * int64_t{sizeof(double)}, 64);
}

void ChannelTotals::add(const Buffers& buffers, int64_t block, std::span<const int64_t> pixels,
                        Range columns) const {
  if (*this) TANDEM_WIDEST(add_outputs)(*this, buffers, block, pixels, columns);
}

void ChannelTotals::finish(const Buffers& buffers) const {
  if (*this) TANDEM_WIDEST(finish_outputs)(*this, buffers);
}

KernelPtr prepare_with_reduction(const KernelRequest& request, PrepareKernel prepare) {
  KernelPtr own = prepare({request.op, request.inputs, request.outputs.first(1), request.attrs,
                           request.threads, request.settings});
  const Reduction* reduction = reduction_of(request);
  if (reduction == nullptr || dynamic_cast<const ReducingKernel*>(own.get()) != nullptr) return own;
  const std::shared_ptr<const Kernel> first = std::move(own);
  const std::vector<Spec> specs = reduction->input_specs(request.outputs[0], request.inputs);
  const std::shared_ptr<const Kernel> second =
      detail::prepare_kernel({*reduction->op, specs, reduction->attrs}, request.outputs.subspan(1));
  KernelPtr both = make_kernel(
      [first, second, others = specs.size() - 1,
       from = reduction->first_input](const Buffers& buffers) {
        first->run(buffers);
        std::array<const void*, detail::max_fused_inputs> inputs{buffers.outputs[0]};
        std::copy_n(buffers.inputs + from, others, &inputs[1]);
        second->run({inputs.data(), buffers.outputs + 1, buffers.workspace});
      },
      std::max(first->workspace_bytes, second->workspace_bytes));
  both->packing = first->packing;
  both->may_overwrite = first->may_overwrite;
  return both;
}

void add_norms(KernelTable& table) {
  const PrepareKernel prepare = [](const KernelRequest& request) {
    return TANDEM_WIDEST(prepare_alone)(request);
  };
  add(table, prepare, {&ops::channel_moments, &ops::channel_sums});
}
#endif

}  // namespace tandem::cpu_backend
