// Each kernel's one parameter. The host includes this, and it heads every kernel's source, so it
// may include nothing. Shapes are parameters, so one compiled kernel serves them all.
#ifndef TANDEM_CUDA_PARAMS_H
#define TANDEM_CUDA_PARAMS_H

namespace tandem::cuda_backend {

using Int = long long;

constexpr int max_axes = 8;
constexpr int block_threads = 256;

/// An index space, innermost axis first.
struct IndexSpace {
  Int count;
  Int rank;
  Int sizes[max_axes];
};

/// Strides are in elements, along the axes of an IndexSpace.
struct Strided {
  const void* data;
  Int strides[max_axes];
};

/// The outputs are dense, in the space's order.
template <int Inputs, int Outputs>
struct ElementwiseParams {
  IndexSpace space;
  Strided inputs[Inputs];
  void* outputs[Outputs];
};

/// If there is an `index`, its value times a step moves the source and the target.
struct CopyParams {
  IndexSpace space;
  Strided source, target, index;
  Int source_step, target_step;
};

/// `space` leaves out the indexed axis, along which there are `length` indices and values.
struct ScatterParams {
  IndexSpace space;
  Strided values, target, index;
  Int length, values_step, target_step, index_step;
  Int partitions;
};

struct ReduceParams {
  IndexSpace kept, reduced;
  void* outputs[4];
  Int words[4];  ///< The rule's own.

  Int threads;            ///< Of a block, that share an output.
  Int threads_are_inner;  ///< Whether those are neighbours.
  void* partials;         ///< If not null, a state for each output and each block along y.
  Int merged_partials;    ///< If not 0, this launch merges that many of them in place of the input.
};

struct ReducedOperand {
  Strided kept;
  Int reduced[max_axes];
};

/// The operands are the loads and then the stores of the Program that gives the elements. `After`
/// is the ElementwiseParams of one that runs on the results, or else Int.
template <int Operands, class After>
struct FusedReduceParams {
  ReduceParams reduction;
  ReducedOperand operands[Operands];
  After after;
};

/// The first index that is out of range. With none, the position is negative.
struct CheckReport {
  Int position, index;
  Int check;  ///< Which of a graph's.
};

struct ScanParams {
  const void* input;
  const void* addends;  ///< Of a recurrence.
  void* output;
  Int rows, length, reverse;
};

/// One pass of a merge sort of indices: sorted runs of `run` become twice as long.
struct MergeParams {
  const void* values;
  const Int* source;  ///< Not read while a run is one item.
  Int* target;
  Int count, length, run, descending;
  Int kept;  ///< How many of each row the target holds.
};

/// A batch of row-major matrices. Each has `pitch` items of the output, and `room` of the scratch.
struct MatrixParams {
  const double* a;
  const double* b;  ///< It has `columns`, which may be 0.
  double* output;
  double* scratch;
  Int size, columns, pitch, room, is_lower;
};

/// `count` complex terms, in rows of `length`, which is the product of the three sizes after it.
struct FourierParams {
  const double* source;
  double* target;
  Int count, length, radix, joined, apart, is_inverse;
};

/// Strides are by logical axis: batch, channel, row, column.
struct PoolParams {
  const void* values;
  const void* image;
  void* output;
  Int values_strides[4], image_strides[4];
  Int count, channels, is_channels_last;
  Int image_size[2], pooled_size[2], window[2], stride[2], padding[2];
  Int count_include_pad;
};

struct SuppressionParams {
  const float* boxes;
  const float* scores;
  Int* output;
  int* lists;  ///< One for each score.
  Int boxes_per_image, classes, most;
  Int score_threshold, iou_threshold;  ///< The bits of floats, as every field is a word.
};

/// The input is `count` rows of floats, or the ids of that many rows of the matrix.
struct QuantizedParams {
  const void* input;
  const void* codes;
  const void* scales;
  float* output;
  signed char* input_codes;
  float* input_scales;
  Int count, rows, columns, blocks;
};

/// `space` is the output's. A step is along the inner axis of the product.
struct IntegerProductParams {
  IndexSpace space;
  Strided a, b, a_zero, b_zero;
  void* sums;
  Int depth, a_step, b_step;
};

/// A tile's rows and keys, the rows that a thread takes at once, and a block's columns of a result.
constexpr int attention_side = 32;
constexpr int attention_strip = 8;
template <int ElementBytes>
constexpr int attention_columns = ElementBytes == 4 ? 128 : 32;

/// [batch...,heads,rows,columns]. With no data, it is not given.
struct AttentionOperand {
  Strided batch;
  Int head, row, column;
};

struct AttentionParams {
  IndexSpace batch;
  AttentionOperand query, key, value, output, statistics, upstream, mask, positions;
  Int key_heads, group, queries, keys, width, value_width;
  double scale;
  Int is_causal;
  Int tiles = 0, column_tiles = 0;  ///< Of the result, in each head of keys.
  Int gradient_of = 0;              ///< The query, the key or the value.
  AttentionOperand result = {};     ///< That gradient.
};

struct RandomParams {
  const void* state;
  void* output;
  Int count;
};

/// `space` is the output's. A step is along the inner axis of the product.
struct ProductParams {
  IndexSpace space;
  Strided a, b;
  void* output;
  Int depth, a_step, b_step;
};

}  // namespace tandem::cuda_backend

#endif
