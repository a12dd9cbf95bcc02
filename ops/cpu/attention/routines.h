// The vector loops of attention, on blocks that lie in cache. A `panel` is two vectors' worth of
// queries. With a query in each lane, a softmax needs no sum across lanes, and keys and values are
// multiplied as they lie, an element at a time.
#pragma once

#include "tandem/runtime/dtype.h"

namespace tandem::cpu_backend::attending {

/// `c = a b`, for [rows,depth] and [depth,columns]. The columns are whole panels.
template <class T>
struct Product {
  int64_t rows, columns, depth;
  const T* a;
  int64_t a_pitch, a_step;  ///< Along its rows and along the depth.
  const T* b;
  int64_t b_pitch;
  T* c;
  int64_t c_pitch;
  bool adds = false;           ///< To what `c` holds.
  const T* factors = nullptr;  ///< If given, each column of that is first multiplied by one.
};

/// What the gradient knows of each query of a panel.
template <class T>
struct KnownOfQueries {
  const T* largest;
  const T* share;       ///< The reciprocal of the sum of exponentials.
  const T* mean_slope;  ///< The weighted mean of the gradients of its weights.
};

/// Dense keys or values in their own dtype, with a width of whole panels. Reading them from memory
/// takes as long as multiplying them, so as many bytes from `next` on are fetched meanwhile.
struct StoredRows {
  const void* first;
  int64_t count, width;
  const void* next;
};

/// For a few queries, and keys or values of one dtype. Scores and weights are [rows,pitch].
template <class T>
struct RowRoutines {
  /// The last vector of scores is filled up with the last key's.
  void (*score)(const T* queries, int64_t rows, const StoredRows& keys, T* scores, int64_t pitch);
  void (*add_weighted)(const T* weights, int64_t pitch, int64_t rows, const StoredRows& values,
                       T* sums);
};

/// What a mask does to a score.
enum class Masking : uint8_t {
  hides_at_zero,
  zeroes_at_zero,
  adds_or_hides,  ///< Where it is -inf, so is the score, even one of NaN.
  adds,
};

template <class T>
struct Routines {
  int64_t lanes;
  int64_t panel() const { return 2 * lanes; }

  void (*multiply)(const Product<T>&);
  /// Multiplies each column of [rows,panel] by its factor.
  void (*scale_panel)(T* values, int64_t rows, const T* factors);
  RowRoutines<T> (*for_rows_of)(DType stored);
  void (*apply_mask)(const T* mask, Masking masking, T* scores, int64_t count);
  /// Without the elements at its end that are at most `floor`.
  int64_t (*length_above)(const T* values, int64_t count, T floor);
  /// The largest in whole panels, or NaN unless all are finite.
  T (*magnitude)(const T* values, int64_t count);

  /// One step of a running softmax, on [keys,panel]. The scores become exponentials. `largest` and
  /// `total` are brought up to date, and `factors` get what the earlier sums must be scaled by.
  void (*weigh_panel)(T* scores, int64_t keys, T* largest, T* total, T* factors);
  /// The same for one query's scores, in whole vectors. It gives the factor.
  T (*weigh_row)(T* scores, int64_t keys, T& largest, T& total);
  /// From the scores and the gradients of the weights, both [keys,panel], to the weights and the
  /// gradients of the scores, both [keys,pitch].
  void (*differentiate)(const T* scores, const T* slopes, int64_t keys, KnownOfQueries<T> known,
                        T* weights, T* score_slopes, int64_t pitch);
};

/// For float and double, on the widest vectors.
template <class T>
Routines<T> widest_routines();
template <>
Routines<float> widest_routines();
template <>
Routines<double> widest_routines();

}  // namespace tandem::cpu_backend::attending
