namespace tandem::cuda_backend {

// A thread for each element of [batch][pixel][tap], or of [batch][tap][pixel] if the channels come
// first. Taps are in the filters' order.
__device__ inline void stage_patches(const PatchParams& p) {
  for_each_index(p.count, [&](Int index) {
    Int rest = index;
    const Int taps = p.channels * p.window[0] * p.window[1];
    const Int pixels = p.output_size[0] * p.output_size[1];
    Int tap = p.is_channels_last ? take_remainder(rest, taps) : 0;
    Int pixel = take_remainder(rest, pixels);
    if (!p.is_channels_last) tap = take_remainder(rest, taps);
    Int offset = rest * p.image_strides[0];
    bool is_inside = true;
#pragma unroll
    for (int axis = 1; axis >= 0; --axis) {
      const Int at = take_remainder(pixel, p.output_size[axis]) * p.stride[axis] - p.padding[axis] +
                     take_remainder(tap, p.window[axis]) * p.dilation[axis];
      is_inside = is_inside && at >= 0 && at < p.image_size[axis];
      offset += at * p.image_strides[axis + 2];
    }
    store<float>(p.patches, index,
                 is_inside ? load<float>(p.image, offset + tap * p.image_strides[1]) : 0.F);
  });
}

}  // namespace tandem::cuda_backend
