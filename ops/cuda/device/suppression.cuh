// A block for each image. Each thread lists its own share of the candidates. A round picks the best
// of all the lists, and each thread drops those that the pick suppresses.

// A box whose corners are the wrong way round is empty.
__device__ inline float shared_area(const float* a, const float* b) {
  float shared = 1;
  for (int axis = 0; axis < 2; ++axis) {
    const float side = (a[axis + 2] < b[axis + 2] ? a[axis + 2] : b[axis + 2]) -
                       (a[axis] > b[axis] ? a[axis] : b[axis]);
    shared *= side > 0 ? side : 0;
  }
  return shared;
}

__device__ inline bool overlap(const float* a, const float* b, float threshold) {
  const float shared = shared_area(a, b);
  return shared > threshold * (shared_area(a, a) + shared_area(b, b) - shared);
}

__device__ inline void suppress(const SuppressionParams& p) {
  __shared__ int offers[block_threads];
  const Int count = p.boxes_per_image * p.classes;
  const float* boxes = p.boxes + blockIdx.x * p.boxes_per_image * 4;
  const float* scores = p.scores + blockIdx.x * count;
  int* const own = p.lists + blockIdx.x * count + threadIdx.x;  // Its items are a block apart.
  const auto better = [&](int a, int b) {
    if (a < 0 || b < 0) return a < 0 ? b : a;
    return scores[a] > scores[b] || (scores[a] == scores[b] && a < b) ? a : b;
  };
  Int length = 0;
  for (Int i = threadIdx.x; i < count; i += blockDim.x) {
    if (scores[i] > __uint_as_float(p.score_threshold))
      own[blockDim.x * length++] = static_cast<int>(i);
  }
  Int found = 0;
  for (int pick = -1; found < p.most; ++found) {
    int offer = -1;
    Int left = 0;
    for (Int i = 0; i < length; ++i) {
      const int item = own[blockDim.x * i];
      if (item == pick || (pick >= 0 && item % p.classes == pick % p.classes &&
                           overlap(boxes + pick / p.classes * 4, boxes + item / p.classes * 4,
                                   __uint_as_float(p.iou_threshold))))
        continue;
      own[blockDim.x * left++] = item;
      offer = better(offer, item);
    }
    length = left;
    offers[threadIdx.x] = offer;
    __syncthreads();
    pick = -1;
    for (unsigned i = 0; i < blockDim.x; ++i) pick = better(pick, offers[i]);
    __syncthreads();
    if (pick < 0) break;
    if (threadIdx.x == 0) p.output[blockIdx.x * p.most + found] = pick;
  }
  for (Int i = found + threadIdx.x; i < p.most; i += blockDim.x)
    p.output[blockIdx.x * p.most + i] = -1;
}
