// How a Program's code meets memory. A thread takes a few neighbouring points, its lanes, and moves
// an operand's values 16 bytes at a time. It looks at the addresses itself, so a view may start
// anywhere, and no result depends on where.
//
// The code of a Program is called as `program(Width<n>(), cursors, valid, stores, visit)`. The
// cursors are its loads' and then its stores'. It calls `visit(lane, values...)` for the first
// `valid` lanes.

template <int Count>
struct Width {
  static constexpr int count = Count;
};

// An operand at a thread's first lane. The step leads to the next.
template <class Index>
struct Cursor {
  const void* data;
  Index offset, step;
};

// What is known of a step when the kernel is compiled: that it is 1, that it is 0, or nothing.
enum class Spacing { adjacent, same, apart };

template <int Bytes>
__device__ auto chunk_of() {
  if constexpr (Bytes >= 16) {
    return uint4();
  } else if constexpr (Bytes == 8) {
    return uint2();
  } else if constexpr (Bytes == 4) {
    return 0U;
  } else {
    return static_cast<unsigned short>(0);
  }
}

template <class T, int Count, Spacing How>
struct Lanes {
  using Chunk = decltype(chunk_of<sizeof(T) * Count>());
  static constexpr bool has_chunks = How == Spacing::adjacent && Count > 1;
  static constexpr int chunk_count = has_chunks ? sizeof(T) * Count / sizeof(Chunk) : 1;

  template <class Index>
  __device__ explicit Lanes(const Cursor<Index>& at)
      : first(static_cast<T*>(const_cast<void*>(at.data)) + at.offset),
        step(How == Spacing::apart ? at.step : How == Spacing::adjacent) {}

  __device__ unsigned misalignment() const {
    return has_chunks ? reinterpret_cast<unsigned long long>(first) % sizeof(Chunk) : 0;
  }

  // A lane past the end repeats the first.
  __device__ void load_each(int valid) {
#pragma unroll
    for (int lane = 0; lane < Count; ++lane) values[lane] = first[(lane < valid ? lane : 0) * step];
  }
  __device__ void store_each(int valid) const {
#pragma unroll
    for (int lane = 0; lane < Count; ++lane) {
      if (lane < valid) first[lane * step] = values[lane];
    }
  }

  __device__ void load_whole() {
    if constexpr (has_chunks) {
#pragma unroll
      for (int i = 0; i < chunk_count; ++i) chunks[i] = reinterpret_cast<const Chunk*>(first)[i];
    } else {
      load_each(Count);
    }
  }
  __device__ void store_whole() const {
    if constexpr (has_chunks) {
#pragma unroll
      for (int i = 0; i < chunk_count; ++i) reinterpret_cast<Chunk*>(first)[i] = chunks[i];
    } else {
      store_each(Count);
    }
  }

  T* first;
  Int step;
  union {
    T values[Count];
    Chunk chunks[chunk_count];
  };
};

// One branch serves all the operands, so that their loads overlap.
template <int Count, class... Operands>
__device__ void load_lanes(int valid, Operands&... operands) {
  if (Count == 1 || (valid == Count && (0U | ... | operands.misalignment()) == 0)) {
    (operands.load_whole(), ...);
  } else {
    (operands.load_each(valid), ...);
  }
}

template <int Count, class... Operands>
__device__ void store_lanes(int valid, const Operands&... operands) {
  if (Count == 1 || (valid == Count && (0U | ... | operands.misalignment()) == 0)) {
    (operands.store_whole(), ...);
  } else {
    (operands.store_each(valid), ...);
  }
}

// Of the lanes from `index` on, those that lie before `count`.
template <int Count, class Index>
__device__ int valid_lanes(Index index, Index count) {
  return Count == 1 || count - index >= Count ? Count : static_cast<int>(count - index);
}

// Moves the first `Count` cursors to a place in a space.
template <int Count, class Index, class StridesOf>
__device__ void advance(Cursor<Index>* cursors, const IndexSpace& space, Index index,
                        const StridesOf& strides_of) {
  at_position(space, index, [&](const auto& at) {
#pragma unroll
    for (int i = 0; i < Count; ++i) cursors[i].offset += at.offset(strides_of(i));
  });
}

// The lanes lie along the innermost axis, so they must divide it, unless it is the only one.
template <int Count, class Index, int Inputs, int Outputs, class Program>
__device__ void run_at(const ElementwiseParams<Inputs, Outputs>& p, Index index,
                       const Program& program) {
  Cursor<Index> cursors[Inputs + Outputs];
#pragma unroll
  for (int i = 0; i < Inputs; ++i)
    cursors[i] = {p.inputs[i].data, 0, static_cast<Index>(p.inputs[i].strides[0])};
#pragma unroll
  for (int i = 0; i < Outputs; ++i) cursors[Inputs + i] = {p.outputs[i], index, 1};
  advance<Inputs>(cursors, p.space, index, [&](int i) { return p.inputs[i].strides; });
  program(Width<Count>(), cursors, valid_lanes<Count>(index, static_cast<Index>(p.space.count)),
          true, [](int) {});
}

template <int Count, class Index, class Params, class Program>
__device__ void run_everywhere(const Params& p, const Program& program) {
  const Index points = static_cast<Index>(gridDim.x) * blockDim.x * Count;
  for (Index index = (static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x) * Count;
       index < static_cast<Index>(p.space.count); index += points)
    run_at<Count>(p, index, program);
}
