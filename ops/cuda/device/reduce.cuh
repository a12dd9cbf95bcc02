// Every reduction is a rule: a State, `none`, `of` one element, `merge`, and `finish`. The order of
// merging follows from the shapes alone, so results repeat bit for bit.

// Where an element of the operands is. `first` is its output's first, if the rule reads that.
template <class T>
struct Element {
  Int output, position;  // Among the kept and among the reduced.
  Wide<T> first;
};

// Merges the states of the threads that share an output. Thread 0 of them gets the whole.
template <class Rule, class State>
__device__ State merge_threads(const ReduceParams& p, State state, int thread, int column) {
  static_assert(sizeof(State) <= 16);
  __shared__ State shared[block_threads];
  const int threads = static_cast<int>(p.threads);
  State* const own = shared + column * threads;
  for (int width = threads; width > 1;) {
    const int next = width > 16 ? width / 16 : 1;
    if (thread < width) own[thread] = state;
    __syncthreads();
    for (int i = thread + next; thread < next && i < width; i += next)
      state = Rule::merge(p, state, own[i]);
    width = next;
  }
  return state;
}

// `before` gives the rule's operands, of which the first is a T, and `after` runs on each output
// once that is stored. A thread's `Count` lanes are neighbouring elements of one output, or with
// `Across` those of neighbouring outputs; then a second launch always finishes.
template <class Rule, class T, bool ReadsFirst, class Index, int Count, bool Across, int Operands,
          class AfterParams, class Before, class After>
__device__ void reduce(const FusedReduceParams<Operands, AfterParams>& all, const Before& before,
                       const After& after) {
  using State = typename Rule::State;
  constexpr int outputs = Across ? Count : 1;
  constexpr int step = Across ? 1 : Count;
  const ReduceParams& p = all.reduction;
  const int threads = static_cast<int>(p.threads);
  const int columns = blockDim.x / threads;
  const int thread = p.threads_are_inner ? threadIdx.x % threads : threadIdx.x / columns;
  const int column = p.threads_are_inner ? threadIdx.x / threads : threadIdx.x % columns;
  const bool merges = p.merged_partials != 0;
  const Int output = (static_cast<Int>(blockIdx.x) * columns + column) * (merges ? 1 : outputs);
  const bool is_active = output < p.kept.count;
  const Index length = is_active ? p.reduced.count : 0;
  State* const partials = static_cast<State*>(p.partials);

  Cursor<Index> starts[Operands];
#pragma unroll
  for (int i = 0; i < Operands; ++i) {
    const ReducedOperand& operand = all.operands[i];
    starts[i] = {operand.kept.data, 0,
                 static_cast<Index>(Across ? operand.kept.strides[0] : operand.reduced[0])};
  }
  advance<Operands>(starts, p.kept, static_cast<Index>(is_active ? output : 0),
                    [&](int i) { return all.operands[i].kept.strides; });
  Wide<T> firsts[outputs] = {};
  if constexpr (ReadsFirst) {
    if (length != 0) {
      before(Width<outputs>(), starts, merges ? 1 : outputs, false,
             [&](int lane, Wide<T> value, auto...) { firsts[lane] = value; });
    }
  }

  State states[outputs];
#pragma unroll
  for (int i = 0; i < outputs; ++i) states[i] = Rule::none();
  for (Int i = thread; is_active && i < p.merged_partials; i += threads)
    states[0] = Rule::merge(p, states[0], partials[output * p.merged_partials + i]);
  for (Index position = (blockIdx.y * threads + thread) * step; !merges && position < length;
       position += gridDim.y * threads * step) {
    Cursor<Index> cursors[Operands];
#pragma unroll
    for (int i = 0; i < Operands; ++i) cursors[i] = starts[i];
    advance<Operands>(cursors, p.reduced, position, [&](int i) { return all.operands[i].reduced; });
    before(Width<Count>(), cursors, Across ? Count : valid_lanes<Count>(position, length), true,
           [&](int lane, auto... values) {
             const int i = Across ? lane : 0;
             const Element<T> e{output + i, static_cast<Int>(position) + lane - i, firsts[i]};
             states[i] = Rule::merge(p, states[i], Rule::of(p, e, values...));
           });
  }

  const bool finishes = merges || partials == nullptr;
#pragma unroll
  for (int i = 0; i < outputs; ++i) {
    if (i > 0 && finishes) break;
    if (i > 0) __syncthreads();  // Some may still be reading the last output's states.
    states[i] = merge_threads<Rule>(p, states[i], thread, column);
    if (is_active && thread == 0 && !finishes)
      partials[(output + i) * gridDim.y + blockIdx.y] = states[i];
  }
  if (!is_active || thread != 0 || !finishes) return;
  Rule::finish(p, Element<T>{output, 0, firsts[0]}, states[0]);
  if constexpr (!is_same<AfterParams, Int>) run_at<1>(all.after, static_cast<Index>(output), after);
}

template <class T, class Total, class Out, bool IsMean>
struct Sum {
  using State = Total;
  static __device__ State none() { return 0; }
  static __device__ State of(const ReduceParams&, const Element<T>&, Wide<T> value) {
    return value;
  }
  static __device__ State merge(const ReduceParams&, State a, State b) { return a + b; }
  static __device__ void finish(const ReduceParams& p, const Element<T>& e, State sum) {
    if constexpr (IsMean) {
      store<Out>(p.outputs[0], e.output, static_cast<double>(sum) / p.reduced.count);
    } else {
      store<Out>(p.outputs[0], e.output, sum);
    }
  }
};

// A mean of Int. The upper and lower halves are summed apart, so that neither wraps.
struct LongMean {
  struct State {
    Int upper, lower;
  };

  static __device__ State none() { return {0, 0}; }
  static __device__ State of(const ReduceParams&, const Element<Int>&, Int value) {
    return {value >> 32, value & 0xffffffffLL};
  }
  static __device__ State merge(const ReduceParams&, State a, State b) {
    const Int lower = a.lower + b.lower;
    return {a.upper + b.upper + (lower >> 32), lower & 0xffffffffLL};
  }
  static __device__ void finish(const ReduceParams& p, const Element<Int>& e, State s) {
    store<float>(p.outputs[0], e.output, (s.upper * 4294967296.0 + s.lower) / p.reduced.count);
  }
};

struct TwoSums {
  struct State {
    double first, second;
  };

  static __device__ State none() { return {0, 0}; }
  static __device__ State merge(const ReduceParams&, State a, State b) {
    return {a.first + b.first, a.second + b.second};
  }
};

// The sums of the distances from a centre, and of their squares. For a variance the centre is the
// first element, so a large mean cancels before anything is rounded. Otherwise it is 0.
template <class T, class Out>
struct Squares : TwoSums {
  enum { is_centred, is_inverted, eps_bits };

  static __device__ State of(const ReduceParams&, const Element<T>& e, Wide<T> value) {
    const Wide<T> centre = e.first;
    double distance = static_cast<double>(value) - centre;
    if constexpr (is_same<T, Int>) {
      const unsigned long long difference = 0ULL + value - centre;
      distance = value < centre ? -static_cast<double>(0ULL - difference) : difference;
    }
    return {distance, distance * distance};
  }
  static __device__ void finish(const ReduceParams& p, const Element<T>& e, State s) {
    double result = s.second;
    if (p.words[is_centred] != 0) {
      const double shift = s.first / p.reduced.count;
      result = s.second / p.reduced.count - shift * shift;
      if (result < 0) result = 0;
    }
    if (p.words[is_inverted] != 0)
      result = 1 / sqrt(result + __longlong_as_double(p.words[eps_bits]));
    store<Out>(p.outputs[0], e.output, result);
  }
};

// The first in an order: by value, with NaN at one end, then by position. Its value goes to output
// 0, or its position to output 1. For a top k, it is the first after the one found before, and
// output 2 is the input, whose rows are contiguous.
template <class T>
struct First {
  enum { wants_largest, nan_is_first, k, found };

  struct State {
    Wide<T> value;
    Int position;  // Negative for none.
  };

  static __device__ bool precedes(const ReduceParams& p, State a, State b) {
    if (a.position < 0 || b.position < 0) return b.position < 0;
    const bool a_is_nan = a.value != a.value;
    if (a_is_nan != (b.value != b.value)) return a_is_nan == (p.words[nan_is_first] != 0);
    if (a_is_nan || a.value == b.value) return a.position < b.position;
    return (a.value > b.value) == (p.words[wants_largest] != 0);
  }

  static __device__ State none() { return {Wide<T>(), -1}; }
  static __device__ State of(const ReduceParams& p, const Element<T>& e, Wide<T> value) {
    const State own{value, e.position};
    if (p.words[found] == 0) return own;
    const Int before = load<Int>(p.outputs[1], e.output * p.words[k] + p.words[found] - 1);
    const State last{load<T>(p.outputs[2], e.output * p.reduced.count + before), before};
    return precedes(p, last, own) ? own : none();
  }
  static __device__ State merge(const ReduceParams& p, State a, State b) {
    return precedes(p, a, b) ? a : b;
  }
  static __device__ void finish(const ReduceParams& p, const Element<T>& e, State first) {
    if (p.outputs[0] != nullptr) store<T>(p.outputs[0], e.output, first.value);
    if (p.outputs[1] != nullptr)
      store<Int>(p.outputs[1], e.output * p.words[k] + p.words[found], first.position);
  }
};

// Of g and of g * (x - centre).
template <class T>
struct ChannelSums : TwoSums {
  static __device__ State of(const ReduceParams&, const Element<T>&, double g, double x,
                             double centre) {
    return {g, g * (x - centre)};
  }
  static __device__ void finish(const ReduceParams& p, const Element<T>& e, State s) {
    store<Wide<T>>(p.outputs[0], e.output, s.first);
    store<Wide<T>>(p.outputs[1], e.output, s.second);
  }
};

// From the sums about the first element.
template <class T>
struct ChannelMoments : TwoSums {
  enum { eps_bits };

  static __device__ State of(const ReduceParams&, const Element<T>& e, double x) {
    const double centred = x - e.first;
    return {centred, centred * centred};
  }
  static __device__ void finish(const ReduceParams& p, const Element<T>& e, State s) {
    const double centre = e.first;
    const double shift = s.first / p.reduced.count;
    double variance = s.second / p.reduced.count - shift * shift;
    if (variance < 0) variance = 0;
    const Wide<T> mean = centre + shift;
    store<Wide<T>>(p.outputs[0], e.output, mean);
    store<Wide<T>>(p.outputs[1], e.output, variance);
    store<Wide<T>>(p.outputs[2], e.output, mean - centre - shift);
    store<Wide<T>>(p.outputs[3], e.output,
                   1 / sqrt(variance + __longlong_as_double(p.words[eps_bits])));
  }
};

// A row's largest value, and the sum of exp(x - largest), or with word 0 its logarithm.
template <class T>
struct SoftmaxSums {
  struct State {
    T largest;
    double sum;
  };

  static __device__ State none() { return {-__uint_as_float(0x7f800000U), 0}; }
  static __device__ State of(const ReduceParams&, const Element<T>&, T value) { return {value, 1}; }
  static __device__ State merge(const ReduceParams&, State a, State b) {
    if (a.largest == b.largest) return {a.largest, a.sum + b.sum};
    const State high = a.largest > b.largest ? a : b;
    const State low = a.largest > b.largest ? b : a;
    return {high.largest, high.sum + low.sum * exp(low.largest - high.largest)};
  }
  static __device__ void finish(const ReduceParams& p, const Element<T>& e, State s) {
    // An infinite largest value gives NaN, unless word 1 asks for the limit and there is one.
    if (p.words[1] == 0 || s.largest < 0 || s.sum != 1) s.sum += s.largest - s.largest;
    store<T>(p.outputs[0], e.output, s.largest);
    store<T>(p.outputs[1], e.output, p.words[0] != 0 ? log(s.sum) : s.sum);
  }
};

// Copies indices to output 0, with negative ones counted from the end. Output 1 is a CheckReport.
// If there is an output 2, only a failure is reported, and sets that word too.
struct CheckIndices {
  enum { lowest, size, padding, check };  // A negative `padding` is an index that passes unchanged.

  struct State {
    Int position, index;
  };

  static __device__ State none() { return {-1, 0}; }
  static __device__ State of(const ReduceParams& p, const Element<Int>& e, Int index) {
    const bool is_padding = index < 0 && index == p.words[padding];
    if (!is_padding && (index < p.words[lowest] || index >= p.words[size]))
      return {e.position, index};
    store<Int>(p.outputs[0], e.position, index < 0 && !is_padding ? index + p.words[size] : index);
    return none();
  }
  static __device__ State merge(const ReduceParams&, State a, State b) {
    return b.position < 0 || (a.position >= 0 && a.position < b.position) ? a : b;
  }
  static __device__ void finish(const ReduceParams& p, const Element<Int>&, State first) {
    if (p.outputs[2] != nullptr && first.position < 0) return;
    *static_cast<CheckReport*>(p.outputs[1]) = {first.position, first.index, p.words[check]};
    if (p.outputs[2] != nullptr) store<Int>(p.outputs[2], 0, 1);
  }
};
