// An f32 convolution whose outputs each read few channels: depthwise and grouped ones, and first
// layers. A patch matrix would cost as much as its product, so a window slides along the image in
// place. A tile is eight pixels of one vector of output channels.
#pragma once

#include "tandem/ops/cpu/conv/line_kernel.h"
#include "tandem/ops/cpu/conv/patches.h"

namespace tandem::cpu_backend::direct {

inline constexpr int tile_pixels = 8;

struct Plan;

/// Some vectors of channels of one line of the output.
struct Line {
  const float* image;
  int64_t first,
      ring_floats;       ///< The first image row that it reads, and where the rows wrap round.
  const float* filters;  ///< As [vector][row][channel][tap][lane], from that row's on.
  int64_t rows;          ///< Of the filter, inside the image.
  Range vectors;
  float* output;
  int64_t offset;
  Finish<float> finish;
};

struct TileRoutine {
  void (*run)(const Plan&, const Line&, Range pixels) = nullptr;
  int64_t lanes = 0;
};

struct Plan {
  Patches patches;
  int64_t channels, group_channels;  ///< Of the output.
  TileRoutine tile = {};

  int64_t vectors() const { return ceil_div(channels, tile.lanes); }
  /// The last vector may overlap the one before it.
  int64_t first_channel(int64_t vector) const {
    return std::min(vector * tile.lanes, channels - tile.lanes);
  }
  int64_t filter_floats() const { return patches.depth() * tile.lanes; }
};

/// Its `run` is null if the GEMM core suits the convolution better.
TileRoutine routine_for(const Plan& plan);

/// Null where there is no routine, or the call has a prologue.
std::unique_ptr<LineKernel> prepare_conv(const KernelRequest& request);

}  // namespace tandem::cpu_backend::direct
