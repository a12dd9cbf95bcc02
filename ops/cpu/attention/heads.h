// How attention's kernels reach their operands. They work on one head of keys and values at a time.
// Its `rows` are the queries of all the heads that share it, by position and then by head, so that
// the keys are read once for all of them.
#pragma once

#include <limits>

#include "tandem/ops/cpu/attention/routines.h"
#include "tandem/ops/cpu/gemm/gemm.h"
#include "tandem/ops/internal/attention.h"

namespace tandem::cpu_backend::attending {

using detail::AttentionCall;
using detail::Softmax;
using enum AttentionCall::Operand;

/// Keys are taken this many at a time: whole tiles of a product, and whole vectors.
inline constexpr int64_t block_keys = 96;

template <class T>
inline constexpr T hidden = -std::numeric_limits<T>::infinity();

/// Hands out aligned pieces of a workspace. With none, it only measures them.
class Carver {
 public:
  explicit Carver(std::byte* workspace = nullptr) : workspace_(workspace) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t offset = std::exchange(bytes_, bytes_ + round_up(count * int64_t{sizeof(T)}, 64));
    return workspace_ == nullptr ? nullptr : reinterpret_cast<T*>(workspace_ + offset);
  }
  int64_t bytes() const { return bytes_; }

 private:
  std::byte* workspace_;
  int64_t bytes_ = 0;
};

/// From [rows,columns] to [columns,rows].
template <class T>
void transpose(const T* source, int64_t source_pitch, int64_t rows, int64_t columns, T* target,
               int64_t pitch) {
  copy_matrix<T>({source, 1, source_pitch}, columns, rows, target, pitch);
}

/// A call that computes in T. Rows in scratch memory are padded with zeros to whole panels.
template <class T>
struct Problem : AttentionCall {
  static constexpr DType wide = sizeof(T) == 4 ? f32 : f64;

  explicit Problem(const KernelRequest& request) : AttentionCall(request) {
    for (size_t i = 0; i < layouts.size(); ++i) {
      if (!layouts[i].is_given) continue;
      conversions[i] = layouts[i].is_input ? conversion(layouts[i].dtype, wide)
                                           : conversion(wide, layouts[i].dtype);
    }
  }

  /// Among how many threads to share this many products over all the rows and `seen` keys.
  int parts_for(int threads, int64_t products, int64_t seen) const {
    const double vectors = static_cast<double>(heads * rows) * static_cast<double>(seen) *
                           static_cast<double>(products * (pitch + value_pitch)) / 8;
    return useful_parts(threads, static_cast<int64_t>(std::min(vectors, 1e18)));
  }

  /// Too few to fill a panel, as in decoding.
  bool has_few_rows() const { return rows <= routines.lanes; }

  /// Whether these rows, the last of a panel or all of it, are too few to pay for one.
  bool are_few(Range some) const { return has_few_rows() || some.size <= routines.lanes / 2; }

  /// Whether the rows of an operand that has one for each query are a plain matrix of T.
  bool is_matrix(int operand) const {
    return group == 1 && layouts[operand].dtype == wide && layouts[operand].column == 1;
  }

  /// Whether the keys or the values lie as they would in scratch memory, but for their dtype.
  bool is_dense(int operand) const {
    const int64_t own = operand == key ? width : value_width;
    return layouts[operand].column == 1 && layouts[operand].row == own && own % panel == 0;
  }

  Routines<T> routines = widest_routines<T>();
  std::array<Routine, operand_count> conversions{};
  int64_t panel = routines.panel();
  int64_t heads = batch.count() * key_heads;  ///< Of keys, in the whole batch.
  int64_t rows = queries * group;
  int64_t pitch = round_up(width, panel);
  int64_t value_pitch = round_up(value_width, panel);
};

/// Room for the scores of one panel with one block of keys.
template <class T>
struct ScoreScratch {
  ScoreScratch(const Problem<T>& p, Carver& carver)
      : keys(carver.take<T>(block_keys * p.pitch)),
        values(carver.take<T>(block_keys * p.value_pitch)),
        scores(carver.take<T>(block_keys * p.panel)),
        mask_rows(carver.take<T>(block_keys * p.panel)),
        mask_columns(carver.take<T>(block_keys * p.panel)) {}

  T *keys, *values, *scores, *mask_rows, *mask_columns;
};

template <class T>
class Head {
 public:
  Head(const Problem<T>& problem, const Buffers& buffers, int64_t index) : p_(&problem) {
    for (int i = 0; i < operand_count; ++i) {
      const AttentionCall::Layout& layout = p_->layouts[i];
      if (!layout.is_given) continue;
      const int64_t head = index % p_->key_heads * (is_by_key(i) ? 1 : p_->group);
      const int64_t offset = p_->batch.offset(i, index / p_->key_heads) + (head * layout.head);
      firsts_[i] =
          static_cast<std::byte*>(p_->address(buffers, i)) + (offset * size_of(layout.dtype));
    }
    if (firsts_[positions] != nullptr) position_ = *reinterpret_cast<int64_t*>(firsts_[positions]);
  }

  std::byte* row_of(int operand, int64_t row) const {
    const AttentionCall::Layout& layout = p_->layouts[operand];
    const int64_t offset = is_by_key(operand) || p_->group == 1
                               ? row * layout.row
                               : (row / p_->group * layout.row) + (row % p_->group * layout.head);
    return firsts_[operand] + (offset * size_of(layout.dtype));
  }

  /// How many keys a row may see. It never falls from one row to the next.
  int64_t keys_of(int64_t row) const {
    return p_->is_causal ? std::min(p_->keys, position_ + (row / p_->group) + 1) : p_->keys;
  }

  bool sees_any(int64_t row) const {
    const int64_t end = keys_of(row);
    if (firsts_[mask] == nullptr || p_->softmax != Softmax::of_seen_keys) return end > 0;
    const T hiding = p_->layouts[mask].dtype == boolean ? 0 : hidden<T>;
    std::array<T, block_keys> given;
    for (int64_t first = 0; first < end; first += block_keys) {
      const int64_t count = std::min(block_keys, end - first);
      read(mask, row, {first, count}, given.data(), count);
      if (std::count(given.begin(), given.begin() + count, hiding) != count) return true;
    }
    return false;
  }

  /// Some columns of a row, and then zeros up to `padded`.
  void read(int operand, int64_t row, Range columns, T* target, int64_t padded) const {
    const AttentionCall::Layout& layout = p_->layouts[operand];
    const int64_t bytes = size_of(layout.dtype);
    const std::byte* source = row_of(operand, row) + (columns.begin * layout.column * bytes);
    std::fill(target + columns.size, target + padded, T{0});
    if (layout.column == 1) return convert(operand, source, target, columns.size);
    visit_bits(bytes, [&]<class Bits>() {
      std::array<Bits, 64> together;
      for (int64_t first = 0; first < columns.size; first += std::ssize(together)) {
        const int64_t count = std::min(std::ssize(together), columns.size - first);
        for (int64_t i = 0; i < count; ++i)
          std::memcpy(&together[i], source + ((first + i) * layout.column * bytes), sizeof(Bits));
        convert(operand, together.data(), target + first, count);
      }
    });
  }

  T scale_of(int64_t row) const {
    const auto own = static_cast<T>(p_->scale);
    return firsts_[factor] == nullptr ? own : own * *reinterpret_cast<T*>(row_of(factor, row));
  }

  /// How many of the keys there are up to the last whose float mask is above `floor` in some row.
  int64_t keys_above(Range rows, Range keys, T floor) const {
    int64_t count = 0;
    for (int64_t i = p_->layouts[mask].row == 0 ? 1 : rows.size; i-- > 0 && count < keys.size;) {
      const T* given = reinterpret_cast<const T*>(row_of(mask, rows.begin + i)) + keys.begin;
      count += p_->routines.length_above(given + count, keys.size - count, floor);
    }
    return count;
  }

  /// Scaled, as [padded_rows,pitch].
  void read_queries(Range rows, int64_t padded_rows, T* target) const {
    for (int64_t i = 0; i < rows.size; ++i) {
      read(query, rows.begin + i, {0, p_->width}, target + (i * p_->pitch), p_->pitch);
      scale(target + (i * p_->pitch), p_->width, scale_of(rows.begin + i));
    }
    std::fill(target + (rows.size * p_->pitch), target + (padded_rows * p_->pitch), T{0});
  }

  /// Some columns of some rows, as [columns,panel], with zeros for the rows that are missing.
  void read_panel(int operand, Range rows, Range columns, T* room, T* target) const {
    const T* source = room;
    int64_t pitch = columns.size;
    if (p_->is_matrix(operand)) {
      source = reinterpret_cast<const T*>(row_of(operand, rows.begin)) + columns.begin;
      pitch = p_->layouts[operand].row;
    } else {
      for (int64_t i = 0; i < rows.size; ++i)
        read(operand, rows.begin + i, columns, room + (i * pitch), pitch);
    }
    if (rows.size < p_->panel) std::fill_n(target, columns.size * p_->panel, T{0});
    transpose(source, pitch, rows.size, columns.size, target, p_->panel);
  }

  /// The other way, for whole rows.
  void write_panel(int operand, Range rows, int64_t columns, const T* source, T* room) const {
    if (p_->is_matrix(operand)) {
      return transpose(source, p_->panel, columns, rows.size,
                       reinterpret_cast<T*>(row_of(operand, rows.begin)), p_->layouts[operand].row);
    }
    transpose(source, p_->panel, columns, rows.size, room, columns);
    for (int64_t i = 0; i < rows.size; ++i)
      write(operand, rows.begin + i, room + (i * columns), columns);
  }

  /// Keys or values, dense and padded: where they lie, if they are so there, or else in `room`.
  const T* block(int operand, Range keys, T* room) const {
    const int64_t width = operand == key ? p_->width : p_->value_width;
    const int64_t pitch = operand == key ? p_->pitch : p_->value_pitch;
    const AttentionCall::Layout& layout = p_->layouts[operand];
    if (!p_->is_dense(operand)) {
      if (layout.dtype == p_->wide && width == pitch) {
        const auto* first = reinterpret_cast<const T*>(row_of(operand, keys.begin));
        copy_matrix<T>({first, layout.row, layout.column}, keys.size, width, room, pitch);
        return room;
      }
      for (int64_t i = 0; i < keys.size; ++i)
        read(operand, keys.begin + i, {0, width}, room + (i * pitch), pitch);
      return room;
    }
    const std::byte* source = row_of(operand, keys.begin);
    if (layout.dtype == p_->wide) return reinterpret_cast<const T*>(source);
    convert(operand, source, room, keys.size * pitch);
    return room;
  }

  void write(int operand, int64_t row, const T* source, int64_t count) const {
    convert(operand, source, row_of(operand, row), count);
  }

  /// Applies the masks, and makes -inf of the scores that the order of positions hides. They are
  /// [keys,panel] if `is_panel`, and else [rows,block_keys].
  void hide(Range rows, Range keys, bool is_panel, const ScoreScratch<T>& scratch) const {
    for (const int operand : {kept, mask}) {
      if (firsts_[operand] == nullptr) continue;
      T* const given = scratch.mask_columns;
      if (is_panel) read_panel(operand, rows, keys, scratch.mask_rows, given);
      for (int64_t i = 0; i < rows.size && !is_panel; ++i)
        read(operand, rows.begin + i, keys, given + (i * block_keys), block_keys);
      p_->routines.apply_mask(given, masking_by(operand), scratch.scores,
                              is_panel ? keys.size * p_->panel : rows.size * block_keys);
    }
    for (int64_t i = 0; i < rows.size; ++i) {
      const int64_t seen = std::max<int64_t>(keys_of(rows.begin + i) - keys.begin, 0);
      if (seen >= keys.size) return;
      for (int64_t j = seen; j < keys.size; ++j)
        scratch.scores[is_panel ? (j * p_->panel) + i : (i * block_keys) + j] = hidden<T>;
    }
  }

  /// The scores of a panel, whose queries are [pitch,panel], with a block of keys.
  void score_panel(Range rows, const T* queries, Range keys, const T* block,
                   const ScoreScratch<T>& scratch) const {
    p_->routines.multiply({keys.size, p_->panel, p_->width, block, p_->pitch, 1, queries, p_->panel,
                           scratch.scores, p_->panel});
    hide(rows, keys, true, scratch);
  }

  static void scale(T* values, int64_t count, T by) {
    for (int64_t i = 0; i < count; ++i) values[i] *= by;
  }

 private:
  static bool is_by_key(int operand) {
    return operand == key || operand == value || operand >= key_gradient;
  }

  Masking masking_by(int operand) const {
    if (operand == kept) return Masking::zeroes_at_zero;
    if (p_->softmax != Softmax::of_seen_keys) return Masking::adds;
    return p_->layouts[mask].dtype == boolean ? Masking::hides_at_zero : Masking::adds_or_hides;
  }

  void convert(int operand, const void* source, void* target, int64_t count) const {
    if (count != 0) p_->conversions[operand](&source, target, count);
  }

  const Problem<T>* p_;
  std::array<std::byte*, operand_count> firsts_{};
  int64_t position_ = 0;
};

KernelPtr prepare_gradient(const KernelRequest& request);

}  // namespace tandem::cpu_backend::attending
