// Attention by a running softmax, in tiles of shared memory. The `rows` of a head of keys are the
// queries of all the heads that share it, by position and then by head. A block owns one tile of
// rows or of keys, and some columns of its result, so sums need no atomics and have a fixed order.

template <class T>
__device__ T least(T a, T b) {
  return a < b ? a : b;
}

// The types are those of the queries, keys, values, mask and output.
template <class Q, class K, class V, class M, class O>
struct Attention {
  using T = Wide<Q>;
  static constexpr int side = attention_side;
  static constexpr int most_columns = attention_columns<sizeof(T)>;
  using Tile = T[side][side + 1];

  struct Shared {
    Tile a, b, weights, slopes;
    T sums[side][most_columns];
    T largest[side], total[side], extra[side];
  };

  // One operand's part of this head.
  template <class Element>
  struct Matrix {
    __device__ Int offset(Int row, Int column) const {
      const Int head = take_remainder(row, group);
      return first + head * operand.head + row * operand.row + column * operand.column;
    }
    __device__ Wide<Element> operator()(Int row, Int column) const {
      return load<Element>(operand.batch.data, offset(row, column));
    }
    __device__ void set(Int row, Int column, T value) const {
      store<Element>(operand.batch.data, offset(row, column), value);
    }

    const AttentionOperand& operand;
    Int first, group;
  };

  __device__ Attention(const AttentionParams& p, Shared& s)
      : p(p), s(s), rows(p.queries * p.group) {
    Int index = blockIdx.x;
    first_column = take_remainder(index, p.column_tiles) * most_columns;
    first = take_remainder(index, p.tiles) * side;
    head = take_remainder(index, p.key_heads);
    item = index;
    position = p.positions.batch.data != nullptr ? by_key<Int>(p.positions)(0, 0) : 0;
  }

  template <class Element>
  __device__ Matrix<Element> matrix(const AttentionOperand& operand, Int group) const {
    const Int batch = Position<max_axes>(p.batch, item).offset(operand.batch.strides);
    return {operand, batch + head * group * operand.head, group};
  }
  template <class Element>
  __device__ Matrix<Element> by_key(const AttentionOperand& operand) const {
    return matrix<Element>(operand, 1);
  }
  template <class Element>
  __device__ Matrix<Element> by_row(const AttentionOperand& operand) const {
    return matrix<Element>(operand, p.group);
  }

  static __device__ T hidden() { return __uint_as_float(0xff800000U); }

  __device__ Int keys_of(Int row) const {
    return p.is_causal != 0 ? least(p.keys, position + row / p.group + 1) : p.keys;
  }

  // Shares `body(i, j)` among the threads, and waits for them all.
  template <class Body>
  static __device__ void each(int count, int inner, const Body& body) {
    for (int i = threadIdx.x; i < count * inner; i += blockDim.x) body(i / inner, i % inner);
    __syncthreads();
  }

  // c[i][j] += the sum over k of a[i][k] b[k][j]. A thread keeps a strip of a column in registers.
  static __device__ void add_product(T* c, int pitch, int count, int columns, int depth, const T* a,
                                     int a_pitch, int a_step, const Tile& b) {
    constexpr int strip = attention_strip;
    each((count + strip - 1) / strip, columns, [&](int part, int j) {
      T sums[strip] = {};
      for (int k = 0; k < depth; ++k) {
#pragma unroll
        for (int i = 0; i < strip; ++i)
          sums[i] = fma(a[(part * strip + i) * a_pitch + k * a_step], b[k][j], sums[i]);
      }
#pragma unroll
      for (int i = 0; i < strip; ++i) {
        if (part * strip + i < count) c[(part * strip + i) * pitch + j] += sums[i];
      }
    });
  }

  // The dot products of some rows, times `factor`, with some keys.
  template <class Rows, class Keys>
  __device__ void dots(Tile& target, const Rows& left, Int row, int count, T factor,
                       const Keys& right, Int key, int keys, Int width) {
    each(count, keys, [&](int i, int j) { target[i][j] = 0; });
    for (Int column = 0; column < width; column += side) {
      const int depth = least<Int>(side, width - column);
      each(count, depth, [&](int i, int k) { s.a[i][k] = left(row + i, column + k) * factor; });
      each(keys, depth, [&](int j, int k) { s.b[k][j] = right(key + j, column + k); });
      add_product(target[0], side + 1, count, keys, depth, s.a[0], side + 1, 1, s.b);
    }
  }

  // Adds `tile`, or its transpose, times `source(k, column)` to the sums.
  template <class Source>
  __device__ void add_to_sums(const Tile& tile, bool is_transposed, int count, int depth,
                              int columns, const Source& source) {
    for (int column = 0; column < columns; column += side) {
      const int some = least(side, columns - column);
      each(depth, some, [&](int k, int j) { s.b[k][j] = source(k, first_column + column + j); });
      add_product(s.sums[0] + column, most_columns, count, some, depth, tile[0],
                  is_transposed ? 1 : side + 1, is_transposed ? side + 1 : 1, s.b);
    }
  }

  // What is added to a score, or -inf.
  __device__ T bias_of(const Matrix<M>& mask, Int row, Int key) const {
    if (key >= keys_of(row)) return hidden();
    if (p.mask.batch.data == nullptr) return 0;
    const T given = mask(row, key);
    return !is_same<M, bool> ? given : given != 0 ? T(0) : hidden();
  }

  __device__ bool sees_any(Int row) const {
    const Matrix<M> mask = by_row<M>(p.mask);
    for (Int key = 0; key < keys_of(row); ++key) {
      if (bias_of(mask, row, key) != hidden()) return true;
    }
    return false;
  }

  // Into `weights`, with -inf for those that are hidden.
  __device__ void score(Int row, int count, Int key, int keys) {
    dots(s.weights, by_row<Q>(p.query), row, count, p.scale, by_key<K>(p.key), key, keys, p.width);
    const Matrix<M> mask = by_row<M>(p.mask);
    each(count, keys, [&](int i, int j) {
      const T bias = bias_of(mask, row + i, key + j);
      s.weights[i][j] = bias == hidden() ? bias : s.weights[i][j] + bias;
    });
  }

  __device__ void forward() {
    const int count = least<Int>(side, rows - first);
    const int columns = least<Int>(most_columns, p.value_width - first_column);
    const Matrix<V> values = by_key<V>(p.value);
    // If all are hidden, taking the largest score would give NaN.
    const auto shift = [&](int i) { return s.largest[i] == hidden() ? T(0) : s.largest[i]; };
    each(count, columns, [&](int i, int j) { s.sums[i][j] = 0; });
    each(count, 1, [&](int i, int) {
      s.largest[i] = hidden();
      s.total[i] = 0;
    });
    for (Int key = 0, end = keys_of(first + count - 1); key < end; key += side) {
      const int keys = least<Int>(side, end - key);
      score(first, count, key, keys);
      each(count, 1, [&](int i, int) {
        const T before = s.largest[i];
        for (int j = 0; j < keys; ++j) {
          if (s.weights[i][j] > s.largest[i]) s.largest[i] = s.weights[i][j];
        }
        s.extra[i] = exp(before - shift(i));
      });
      each(count, keys, [&](int i, int j) { s.weights[i][j] = exp(s.weights[i][j] - shift(i)); });
      each(count, 1, [&](int i, int) {
        T sum = 0;
        for (int j = 0; j < keys; ++j) sum += s.weights[i][j];
        s.total[i] = s.total[i] * s.extra[i] + sum;
      });
      each(count, columns, [&](int i, int j) { s.sums[i][j] *= s.extra[i]; });
      add_to_sums(s.weights, false, count, keys, columns,
                  [&](int k, Int column) { return values(key + k, column); });
    }
    // Scores that are seen, but all -inf, give NaN, as a softmax does.
    each(count, 1, [&](int i, int) {
      if (s.total[i] == 0 && sees_any(first + i)) s.total[i] = hidden() - hidden();
    });
    const Matrix<O> output = by_row<O>(p.output);
    each(count, columns, [&](int i, int j) {
      output.set(first + i, first_column + j, s.total[i] == 0 ? T(0) : s.sums[i][j] / s.total[i]);
    });
    const Matrix<T> statistics = by_row<T>(p.statistics);
    each(first_column == 0 ? count : 0, 1, [&](int i, int) {
      statistics.set(first + i, 0, shift(i));
      statistics.set(first + i, 1, s.total[i] == 0 ? T(0) : 1 / s.total[i]);
    });
  }

  // Each row's largest score, the reciprocal of its total, and the weighted mean of the gradients
  // of its weights.
  __device__ void recall(Int row, int count) {
    const Matrix<T> statistics = by_row<T>(p.statistics);
    const Matrix<O> output = by_row<O>(p.output);
    const Matrix<O> upstream = by_row<O>(p.upstream);
    each(count, 1, [&](int i, int) {
      s.largest[i] = statistics(row + i, 0);
      s.total[i] = statistics(row + i, 1);
      T sum = 0;
      for (Int j = 0; j < p.value_width; ++j)
        sum = fma(upstream(row + i, j), output(row + i, j), sum);
      s.extra[i] = sum;
    });
  }

  // Makes the weights again, and if asked the gradients of the scores.
  __device__ void weigh(Int row, int count, Int key, int keys, bool with_slopes) {
    score(row, count, key, keys);
    if (with_slopes) {
      dots(s.slopes, by_row<O>(p.upstream), row, count, 1, by_key<V>(p.value), key, keys,
           p.value_width);
    }
    each(count, keys, [&](int i, int j) {
      const T weight = exp(s.weights[i][j] - s.largest[i]) * s.total[i];
      s.weights[i][j] = weight;
      if (with_slopes) s.slopes[i][j] = weight == 0 ? T(0) : weight * (s.slopes[i][j] - s.extra[i]);
    });
  }

  __device__ void query_gradient() {
    const int count = least<Int>(side, rows - first);
    const int columns = least<Int>(most_columns, p.width - first_column);
    const Matrix<K> source = by_key<K>(p.key);
    each(count, columns, [&](int i, int j) { s.sums[i][j] = 0; });
    recall(first, count);
    for (Int key = 0, end = keys_of(first + count - 1); key < end; key += side) {
      const int keys = least<Int>(side, end - key);
      weigh(first, count, key, keys, true);
      add_to_sums(s.slopes, false, count, keys, columns,
                  [&](int k, Int column) { return source(key + k, column); });
    }
    const Matrix<Q> result = by_row<Q>(p.result);
    each(count, columns, [&](int i, int j) {
      result.set(first + i, first_column + j, s.sums[i][j] * static_cast<T>(p.scale));
    });
  }

  __device__ void key_or_value_gradient(bool is_of_keys) {
    const int owned = least<Int>(side, p.keys - first);
    const int columns =
        least<Int>(most_columns, (is_of_keys ? p.width : p.value_width) - first_column);
    const Matrix<Q> queries = by_row<Q>(p.query);
    const Matrix<O> upstream = by_row<O>(p.upstream);
    each(owned, columns, [&](int i, int j) { s.sums[i][j] = 0; });
    for (Int row = 0; row < rows; row += side) {
      const int count = least<Int>(side, rows - row);
      const Int seen = keys_of(row + count - 1) - first;
      if (seen <= 0) continue;
      const int keys = least<Int>(owned, seen);
      recall(row, count);
      weigh(row, count, first, keys, is_of_keys);
      add_to_sums(is_of_keys ? s.slopes : s.weights, true, keys, count, columns,
                  [&](int k, Int column) -> T {
                    if (is_of_keys) return queries(row + k, column) * static_cast<T>(p.scale);
                    return s.total[k] == 0 ? T(0) : upstream(row + k, column);
                  });
    }
    const Matrix<K> of_keys = by_key<K>(p.result);
    const Matrix<V> of_values = by_key<V>(p.result);
    each(owned, columns, [&](int i, int j) {
      if (is_of_keys) {
        of_keys.set(first + i, first_column + j, s.sums[i][j]);
      } else {
        of_values.set(first + i, first_column + j, s.sums[i][j]);
      }
    });
  }

  const AttentionParams& p;
  Shared& s;
  Int rows, item, head, position;
  Int first, first_column;  // Of what this block owns.
};

template <bool IsGradient, class... Types>
__device__ void attend(const AttentionParams& p) {
  __shared__ typename Attention<Types...>::Shared shared;
  Attention<Types...> block(p, shared);
  if constexpr (!IsGradient) {
    block.forward();
  } else if (p.gradient_of == 0) {
    block.query_gradient();
  } else {
    block.key_or_value_gradient(p.gradient_of == 1);
  }
}
