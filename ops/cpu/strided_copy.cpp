#include "tandem/ops/cpu/strided_copy.h"

#include <cstring>

#include "tandem/ops/cpu/gemm/gemm.h"

namespace tandem::cpu_backend {
namespace {

using Axis = StridedCopy::Axis;
using MovePlane = StridedCopy::MovePlane;

template <class T, bool Adds>
void move_line(const std::byte* from, std::byte* to, Axis line) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < line.size; ++i, from += line.from, to += line.to) {
    const T value = *reinterpret_cast<const T*>(from);
    T& target = *reinterpret_cast<T*>(to);
    target = Adds ? target + value : value;
  }
}

// From a few dense columns to dense rows, as for an image's channels. Compilers vectorise it.
template <class T, int64_t Columns>
void interleave(const std::byte* from, std::byte* to, Axis rows, Axis columns) {
  const auto* __restrict source = reinterpret_cast<const T*>(from);
  auto* __restrict target = reinterpret_cast<T*>(to);
  const int64_t pitch = columns.from / int64_t{sizeof(T)};
  for (int64_t row = 0; row < rows.size; ++row) {
    for (int64_t column = 0; column < Columns; ++column)
      target[(row * Columns) + column] = source[(column * pitch) + row];
  }
}

// From dense columns to dense rows, in tiles whose lines stay in the cache. It only moves bits, so
// the elements need not be floats.
void transpose_tiles(const std::byte* from, std::byte* to, Axis rows, Axis columns) {
  constexpr int64_t bytes = sizeof(float);
  constexpr int64_t least = 4;  // A last tile that would be smaller overlaps the one before.
  constexpr int64_t height = 128;
  // Columns that lie whole pages apart compete for one set of the cache.
  const int64_t width = columns.from % 4096 == 0 ? 16 : 64;
  for (int64_t i = 0; i < rows.size; i += height) {
    const int64_t row = std::min(i, rows.size - least);
    for (int64_t j = 0; j < columns.size; j += width) {
      const int64_t column = std::min(j, columns.size - least);
      copy_transposed(reinterpret_cast<const float*>(from + (column * columns.from)) + row,
                      columns.from / bytes, std::min(height, rows.size - row),
                      std::min(width, columns.size - column),
                      reinterpret_cast<float*>(to + (row * rows.to)) + column, rows.to / bytes);
    }
  }
}

// Short rows, and those of a large transposed source, are moved column by column, in bands that
// stay in cache.
template <class T, bool Adds>
void move_elements(const std::byte* from, std::byte* to, Axis rows, Axis columns) {
  constexpr int64_t short_row = 8;
  constexpr int64_t band = 128;
  if constexpr (!Adds && sizeof(T) == 4) {
    constexpr std::array ways{interleave<T, 2>, interleave<T, 3>, interleave<T, 4>};
    if (columns.size >= 2 && columns.size <= 4 && columns.to == sizeof(T) &&
        rows.from == sizeof(T) && rows.to == columns.size * columns.to)
      return ways[columns.size - 2](from, to, rows, columns);
    if (rows.from == sizeof(T) && columns.to == sizeof(T) && std::min(rows.size, columns.size) >= 4)
      return transpose_tiles(from, to, rows, columns);
  }
  const bool is_transposed = rows.from == sizeof(T) && rows.size >= 4 && columns.from >= 1024;
  if (is_transposed || columns.size < std::min(rows.size, short_row)) {
    for (int64_t row = 0; row < rows.size; row += band) {
      for (int64_t column = 0; column < columns.size; ++column) {
        move_line<T, Adds>(from + (row * rows.from) + (column * columns.from),
                           to + (row * rows.to) + (column * columns.to),
                           {std::min(band, rows.size - row), rows.from, rows.to});
      }
    }
    return;
  }
  for (int64_t row = 0; row < rows.size; ++row, from += rows.from, to += rows.to) {
    if (Adds && columns.from == sizeof(T) && columns.to == sizeof(T)) {
      for (int64_t i = 0; i < columns.size; ++i)
        reinterpret_cast<T*>(to)[i] += reinterpret_cast<const T*>(from)[i];
    } else {
      move_line<T, Adds>(from, to, columns);
    }
  }
}

// Rows with no gaps are copied, or else filled with one T. A row of `Piece` bytes up to twice that
// is two moves, one at each end. With no Piece it has any length.
template <class T, bool Fills, int64_t Piece>
void move_dense_rows(const std::byte* from, std::byte* to, Axis rows, Axis columns) {
  const int64_t bytes = columns.size * columns.to;
  for (int64_t row = 0; row < rows.size; ++row, from += rows.from, to += rows.to) {
    if constexpr (Piece == 0 && Fills) {
      const T value = *reinterpret_cast<const T*>(from);
      constexpr int64_t line = 64 / sizeof(T);
      T* rest = reinterpret_cast<T*>(to);
      for (int64_t lines = columns.size / line; lines > 0; --lines)
        rest = std::fill_n(rest, line, value);
      std::fill_n(rest, columns.size % line, value);
    } else if constexpr (Piece == 0) {
      std::memcpy(to, from, bytes);
    } else if constexpr (Fills) {
      const T value = *reinterpret_cast<const T*>(from);
      std::fill_n(reinterpret_cast<T*>(to), Piece / sizeof(T), value);
      std::fill_n(reinterpret_cast<T*>(to + bytes - Piece), Piece / sizeof(T), value);
    } else {
      std::memcpy(to, from, Piece);
      std::memcpy(to + bytes - Piece, from + bytes - Piece, Piece);
    }
  }
}

template <class T, bool Fills, int64_t Piece = sizeof(T)>
MovePlane dense_rows_of(int64_t bytes) {
  if constexpr (Piece > 32) {
    return move_dense_rows<T, Fills, 0>;
  } else {
    return bytes <= 2 * Piece ? move_dense_rows<T, Fills, Piece>
                              : dense_rows_of<T, Fills, 2 * Piece>(bytes);
  }
}

MovePlane mover_for(const Loops& loops, int64_t element_bytes, bool adds, int64_t row_bytes) {
  if (adds) return element_bytes == 8 ? move_elements<double, true> : move_elements<float, true>;
  if (loops.stride(1) == 1 && loops.stride(0) == 1) return dense_rows_of<uint8_t, false>(row_bytes);
  return visit_bits(element_bytes, [&]<class T>() -> MovePlane {
    const bool fills = loops.stride(1) == 1 && loops.stride(0) == 0;
    return fills ? dense_rows_of<T, true>(row_bytes) : move_elements<T, false>;
  });
}

}  // namespace

StridedCopy::StridedCopy(Loops loops, int64_t element_bytes, bool adds)
    : loops_(std::move(loops)),
      element_bytes_(element_bytes),
      move_rows_(mover_for(loops_, element_bytes, adds, loops_.size(0) * element_bytes)),
      move_part_(mover_for(loops_, element_bytes, adds, INT64_MAX)) {}

StridedCopy::Axis StridedCopy::axis_of(int axis, int64_t size) const {
  return {size, loops_.stride(0, axis) * element_bytes_, loops_.stride(1, axis) * element_bytes_};
}

void StridedCopy::operator()(const void* source, void* target, int64_t begin, int64_t end) const {
  if (begin == 0 && end == loops_.size(0) * loops_.size(1) && end > 0) {  // As most small ones are.
    move_rows_(static_cast<const std::byte*>(source), static_cast<std::byte*>(target),
               axis_of(1, loops_.size(1)), axis_of(0, loops_.size(0)));
    return;
  }
  while (begin < end) {
    const Box box = box_at(loops_, begin, end - begin);
    move_box(static_cast<const std::byte*>(source) + (loops_.offset(0, begin) * element_bytes_),
             static_cast<std::byte*>(target) + (loops_.offset(1, begin) * element_bytes_), box.axis,
             box.steps);
    begin += box.count;
  }
}

void StridedCopy::move_box(const std::byte* from, std::byte* to, int axis, int64_t steps) const {
  const Axis outer = axis_of(axis, steps);
  if (axis == 0) {
    move_part_(from, to, {1, 0, 0}, outer);
  } else if (axis == 1) {
    move_rows_(from, to, outer, axis_of(0, loops_.size(0)));
  } else if (axis == 2) {
    // Any two axes make a plane, so the longer is taken with the rows.
    const Axis columns = axis_of(0, loops_.size(0));
    Axis rows = axis_of(1, loops_.size(1));
    Axis planes = outer;
    constexpr int64_t few_rows = 8;
    constexpr int64_t cached_bytes = 32 << 10;
    if (rows.size < std::min(planes.size, few_rows) && planes.size * planes.to <= cached_bytes)
      std::swap(rows, planes);
    for (int64_t i = 0; i < planes.size; ++i)
      move_rows_(from + (i * planes.from), to + (i * planes.to), rows, columns);
  } else {
    for (int64_t i = 0; i < steps; ++i)
      move_box(from + (i * outer.from), to + (i * outer.to), axis - 1, loops_.size(axis - 1));
  }
}

}  // namespace tandem::cpu_backend
