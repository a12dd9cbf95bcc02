// A thread for each output. A gradient gathers from the windows that cover its pixel, so it needs
// no atomics.

struct Pixel {
  Int batch, channel, y, x;

  __device__ Int offset(const Int* strides) const {
    return batch * strides[0] + channel * strides[1] + y * strides[2] + x * strides[3];
  }
};

__device__ inline Pixel pixel_at(const PoolParams& p, const Int* size, Int index) {
  Pixel pixel;
  if (p.is_channels_last) pixel.channel = take_remainder(index, p.channels);
  pixel.x = take_remainder(index, size[1]);
  pixel.y = take_remainder(index, size[0]);
  if (!p.is_channels_last) pixel.channel = take_remainder(index, p.channels);
  pixel.batch = index;
  return pixel;
}

struct Span {
  Int begin, end;
};

// The pixels of window `at` along one axis, clipped to the image.
__device__ inline Span window_span(const PoolParams& p, int axis, Int at) {
  const Int begin = at * p.stride[axis] - p.padding[axis];
  const Int end = begin + p.window[axis];
  return {begin < 0 ? 0 : begin, end > p.image_size[axis] ? p.image_size[axis] : end};
}

// The windows that hold pixel `at` along one axis.
__device__ inline Span covering_span(const PoolParams& p, int axis, Int at) {
  const Int reach = at + p.padding[axis];
  const Int end = reach / p.stride[axis] + 1;
  return {reach < p.window[axis] ? 0 : (reach - p.window[axis]) / p.stride[axis] + 1,
          end > p.pooled_size[axis] ? p.pooled_size[axis] : end};
}

template <class Visit>
__device__ void for_each_pixel(Pixel pixel, Span rows, Span columns, const Visit& visit) {
  for (pixel.y = rows.begin; pixel.y < rows.end; ++pixel.y) {
    for (pixel.x = columns.begin; pixel.x < columns.end; ++pixel.x) visit(pixel);
  }
}

__device__ inline Int divisor_of(const PoolParams& p, Pixel window) {
  if (p.count_include_pad) return p.window[0] * p.window[1];
  const Span rows = window_span(p, 0, window.y);
  const Span columns = window_span(p, 1, window.x);
  return (rows.end - rows.begin) * (columns.end - columns.begin);
}

// The first largest pixel of a window, or its first NaN.
template <class T>
__device__ Pixel winner_of(const PoolParams& p, Pixel window) {
  const Span rows = window_span(p, 0, window.y);
  const Span columns = window_span(p, 1, window.x);
  Pixel winner{window.batch, window.channel, rows.begin, columns.begin};
  Wide<T> best = load<T>(p.image, winner.offset(p.image_strides));
  for_each_pixel(window, rows, columns, [&](Pixel pixel) {
    const Wide<T> value = load<T>(p.image, pixel.offset(p.image_strides));
    if (value <= best || best != best) return;
    best = value;
    winner = pixel;
  });
  return winner;
}

// With the image as its own values, this is the max pool.
template <class T>
__device__ void max_pool_select(const PoolParams& p) {
  for_each_index(p.count, [&](Int i) {
    const Pixel winner = winner_of<T>(p, pixel_at(p, p.pooled_size, i));
    store<T>(p.output, i, load<T>(p.values, winner.offset(p.values_strides)));
  });
}

template <class T>
__device__ void avg_pool(const PoolParams& p) {
  for_each_index(p.count, [&](Int i) {
    const Pixel window = pixel_at(p, p.pooled_size, i);
    double sum = 0;
    for_each_pixel(window, window_span(p, 0, window.y), window_span(p, 1, window.x),
                   [&](Pixel pixel) { sum += load<T>(p.values, pixel.offset(p.values_strides)); });
    store<T>(p.output, i, sum / divisor_of(p, window));
  });
}

template <class T, bool IsMax>
__device__ void pool_gradient(const PoolParams& p) {
  for_each_index(p.count, [&](Int i) {
    const Pixel own = pixel_at(p, p.image_size, i);
    Wide<T> sum = 0;
    for_each_pixel(own, covering_span(p, 0, own.y), covering_span(p, 1, own.x), [&](Pixel window) {
      const Wide<T> upstream = load<T>(p.values, window.offset(p.values_strides));
      if constexpr (IsMax) {
        const Pixel winner = winner_of<T>(p, window);
        if (winner.y == own.y && winner.x == own.x) sum += upstream;
      } else {
        sum += upstream / divisor_of(p, window);
      }
    });
    store<T>(p.output, i, sum);
  });
}
