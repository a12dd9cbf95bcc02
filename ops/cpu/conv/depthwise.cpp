// An f32 convolution with one filter for each channel, a few vectors of channels at a time.
#include "tandem/ops/cpu/conv/patches.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/conv/depthwise.cpp"
#include "tandem/ops/cpu/gemm/epilogue_vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

// One output row: the taps of its filter rows that fall inside the image.
struct Row {
  const float* image;    // The first image row that it reads.
  const float* filters;  // As [tap][channel], from that row's taps on.
  int64_t taps, row_step;
  float* output;
  int64_t offset;
  Finish<float> finish;
};

// `Index` counts vectors of channels, pixel by pixel. All the pixels have the same `taps` inside.
template <int Vectors, int... Index, class D>
HWY_INLINE void run_tile(D d, const Patches& patches, const Row& row, int64_t position, Range taps,
                         int64_t channel) {
  constexpr int64_t step = hn::MaxLanes(D{});
  const PatchAxis& x = patches.x;
  const int64_t channels = patches.pixel_channels;
  const int64_t pixel_step = x.stride * channels;
  std::array<hn::Vec<D>, sizeof...(Index)> sums{(static_cast<void>(Index), hn::Zero(d))...};
  for (int64_t y = 0; y < row.taps; ++y) {
    const float* pixel =
        row.image + (y * row.row_step) + (x.source(position, taps.begin) * channels) + channel;
    const float* filter = row.filters + (((y * x.taps) + taps.begin) * channels) + channel;
    for (int64_t tap = 0; tap < taps.size;
         ++tap, pixel += x.dilation * channels, filter += channels) {
      sums = {hn::MulAdd(
          hn::LoadU(d, filter + (Index % Vectors * step)),
          hn::LoadU(d, pixel + (Index / Vectors * pixel_step) + (Index % Vectors * step)),
          sums[Index])...};
    }
  }
  const std::array offsets{(row.offset + ((position + Index) * channels))...};
  finish_tile<Vectors, Index...>(d, sums, row.finish, row.output, offsets.data(), channel);
}

template <int... Pixel>
void run_pixels(const Patches& patches, const Row& row, int64_t position, Range taps) {
  constexpr int pixels = sizeof...(Pixel);
  int64_t c = 0;
  for (; c + (2 * lanes) <= patches.pixel_channels; c += 2 * lanes)
    run_tile<2, Pixel..., (pixels + Pixel)...>(Tag{}, patches, row, position, taps, c);
  const hn::CappedTag<float, 4> narrow;
  for (constexpr int64_t step = hn::MaxLanes(narrow); c + step <= patches.pixel_channels; c += step)
    run_tile<1, Pixel...>(narrow, patches, row, position, taps, c);
  for (; c < patches.pixel_channels; ++c)
    run_tile<1, Pixel...>(hn::CappedTag<float, 1>(), patches, row, position, taps, c);
}

void run_row(const Patches& patches, const Buffers& buffers, const Epilogue& epilogue,
             int64_t line) {
  const PatchAxis& x = patches.x;
  const PatchAxis& y = patches.y;
  const int64_t channels = patches.pixel_channels;
  const Range rows = y.taps_inside(line % y.positions);
  const int64_t first_row =
      (line / y.positions * y.source_size) + y.source(line % y.positions, rows.begin);
  const Row row{buffers.in<float>(0) + (first_row * x.source_size * channels),
                buffers.in<float>(1) + (rows.begin * x.taps * channels),
                rows.size,
                y.dilation * x.source_size * channels,
                buffers.out<float>(),
                line * x.positions * channels,
                epilogue.in_registers<float>(buffers)};
  const Range whole = x.positions_inside();
  for (int64_t position = 0; position < x.positions;) {
    if (position >= whole.begin && position + 4 <= whole.begin + whole.size) {
      run_pixels<0, 1, 2, 3>(patches, row, position, {0, x.taps});
      position += 4;
    } else {
      run_pixels<0>(patches, row, position, x.taps_inside(position));
      ++position;
    }
  }
  epilogue.finish(buffers, {row.offset, x.positions * channels});
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
bool is_depthwise(const KernelRequest& request) {
  if (&request.op != &ops::conv2d || request.outputs[0].dtype() != f32) return false;
  const int64_t groups = request.attrs.as<ConvAttrs>().groups;
  return groups > 1 && request.inputs[0].shape()[1] == groups &&
         request.outputs[0].shape()[1] == groups;
}

KernelPtr prepare_depthwise(const KernelRequest& request) {
  const Spec& weight = request.inputs[1];
  const Spec& output = request.outputs[0];
  const Patches patches =
      Patches::forward(request.attrs.as<ConvAttrs>(), request.inputs[0].shape(), output.shape());
  const int64_t lines = patches.images * patches.y.positions;
  const Epilogue epilogue(request);
  KernelPtr kernel = make_kernel([=, parts = useful_parts(request.threads, 2 * output.numel(),
                                                          lines)](const Buffers& buffers) {
    share_tasks(parts, lines, [&](int64_t line, int) {
      TANDEM_WIDEST(run_row)(patches, buffers, epilogue, line);
    });
  });
  const auto pack = [patches, strides = weight.strides()](const Buffers& buffers) {
    const int64_t channels = patches.pixel_channels;
    for (int64_t y = 0; y < patches.y.taps; ++y) {
      copy_matrix<float>({buffers.in<float>(0) + (y * strides[2]), strides[3], strides[0]},
                         patches.x.taps, channels,
                         buffers.out<float>() + (y * patches.x.taps * channels), channels);
    }
  };
  kernel->packing = {1, weight.bytes(), Key('d', weight), make_kernel(pack)};
  kernel->may_overwrite = epilogue.overwrites(false);
  return kernel;
}
#endif

}  // namespace tandem::cpu_backend
