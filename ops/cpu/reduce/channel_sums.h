#pragma once

#include <cstdint>

namespace tandem::cpu_backend {

/// Channels-last pixels of `x` and of its weights `g`. With no `g`, the weights are x - centre.
template <class T>
struct ChannelRows {
  const T* g;
  const T* x;
  int64_t g_pitch, x_pitch;
  const T* centre;
  int64_t rows, channels;
};

/// Adds each channel's sum of g to `totals`, and after those, its sum of g * (x - centre).
/// `scratch` is as long as `totals`.
void add_channel_sums(const ChannelRows<float>& rows, float* scratch, double* totals);
void add_channel_sums(const ChannelRows<double>& rows, double* scratch, double* totals);

}  // namespace tandem::cpu_backend
