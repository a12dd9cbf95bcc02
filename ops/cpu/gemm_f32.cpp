// The f32 register tile: up to six rows of C by one panel, held in vector registers for a whole
// block's depth. Highway compiles this file once per instruction set.
#include <array>
#include <utility>

#include "tandem/ops/cpu/gemm.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/ops/cpu/gemm_f32.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu_backend::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;

constexpr int64_t lanes = hn::MaxLanes(Tag{});
// Six rows of sums, a row of B and a broadcast fill 15 of AVX2's 16 registers, or 29 of 32.
constexpr int panel_vectors = HWY_ARCH_X86 && lanes < 16 ? 2 : 4;
constexpr int64_t width = panel_vectors * lanes;
constexpr int64_t unroll = 4;

struct Tile {
  int64_t row, column, columns;
  const float* panel;
  const float* prefetch;  // Part of the next panel, which is often still in main memory.
  int64_t prefetch_step;
};

HWY_INLINE Vector load(const float* source, int64_t count) {
  if (count >= lanes) return hn::LoadU(Tag{}, source);
  std::array<float, lanes> padded{};
  for (int64_t i = 0; i < count; ++i) padded[i] = source[i];
  return hn::LoadU(Tag{}, padded.data());
}

HWY_INLINE void store(Vector value, float* target, int64_t count) {
  if (count >= lanes) {
    hn::StoreU(value, Tag{}, target);
    return;
  }
  std::array<float, lanes> padded;
  hn::StoreU(value, Tag{}, padded.data());
  for (int64_t i = 0; i < count; ++i) target[i] = padded[i];
}

// Finishes `count` sums from `column` on, and stores them in the row of C at `row_offset`.
HWY_INLINE void finish(Vector sum, const Finish<float>& steps, float* c, int64_t row_offset,
                       int64_t column, int64_t count) {
  if (steps.bias != nullptr) sum = hn::Add(sum, load(steps.bias + column, count));
  if (steps.addend != nullptr) sum = hn::Add(sum, load(steps.addend + row_offset + column, count));
  if (steps.relu) sum = hn::IfThenZeroElse(hn::Le(sum, hn::Zero(Tag{})), sum);
  store(sum, c + row_offset + column, count);
}

HWY_NOINLINE void finish_partial_tile(const Block<float>& block, const Tile& tile, int rows,
                                      const float* sums) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t j = 0; j < tile.columns; j += lanes) {
      finish(hn::LoadU(Tag{}, sums + (row * width) + j), block.finish, block.c,
             block.row_offsets[tile.row + row], tile.column + j, tile.columns - j);
    }
  }
}

// Index counts the tile's vectors row by row. Folds over it unroll every loop, so each sum has a
// register of its own.
template <int Vectors, int... Index>
HWY_INLINE void accumulate(std::array<Vector, sizeof...(Index)>& sums, const float* a,
                           int64_t row_stride, const float* b) {
  ((sums[Index] = hn::MulAdd(hn::Set(Tag{}, a[Index / Vectors * row_stride]),
                             hn::LoadU(Tag{}, b + (Index % Vectors * lanes)), sums[Index])),
   ...);
}

template <int Vectors, int... Index>
void run_tile(const Block<float>& block, const Tile& tile) {
  const int64_t* row_offsets = block.row_offsets + tile.row;
  const float* addend = block.finish.addend != nullptr ? block.finish.addend : block.c;
  (__builtin_prefetch(
       block.c + row_offsets[Index / Vectors] + tile.column + (Index % Vectors * lanes), 1),
   ...);
  (__builtin_prefetch(addend + row_offsets[Index / Vectors] + tile.column +
                      (Index % Vectors * lanes)),
   ...);

  std::array<Vector, sizeof...(Index)> sums{(static_cast<void>(Index), hn::Zero(Tag{}))...};
  const int64_t row_stride = block.a.row_stride;
  const int64_t step = block.a.column_stride;
  const float* a = block.a.data + (tile.row * row_stride);
  const float* b = tile.panel;
  const float* prefetch = tile.prefetch;
  const float* const end = b + (block.depth * width);
  for (; end - b >= unroll * width; prefetch += tile.prefetch_step) {
    __builtin_prefetch(prefetch, 0, 2);
#pragma GCC unroll 4
    for (int64_t k = 0; k < unroll; ++k, a += step, b += width)
      accumulate<Vectors, Index...>(sums, a, row_stride, b);
  }
  for (; b != end; a += step, b += width) accumulate<Vectors, Index...>(sums, a, row_stride, b);

  if (tile.columns == Vectors * lanes) {
    const Finish<float> steps = block.finish;
    float* const c = block.c;
    const int64_t column = tile.column;
    (finish(sums[Index], steps, c, row_offsets[Index / Vectors], column + (Index % Vectors * lanes),
            lanes),
     ...);
  } else {
    std::array<float, tile_rows * width> spilled;
    (hn::StoreU(sums[Index], Tag{},
                &spilled[(Index / Vectors * width) + (Index % Vectors * lanes)]),
     ...);
    finish_partial_tile(block, tile, sizeof...(Index) / Vectors, spilled.data());
  }
}

using TileFunction = void (*)(const Block<float>&, const Tile&);

template <int Vectors, int... Index>
constexpr TileFunction tile_function(std::integer_sequence<int, Index...> /*vectors*/) {
  return run_tile<Vectors, Index...>;
}

// One function for each count of rows and of vectors.
template <int... Shape>
constexpr std::array<TileFunction, sizeof...(Shape)> tile_functions(
    std::integer_sequence<int, Shape...> /*shapes*/) {
  return {tile_function<(Shape % panel_vectors) + 1>(
      std::make_integer_sequence<int, ((Shape / panel_vectors) + 1) *
                                          ((Shape % panel_vectors) + 1)>{})...};
}

// A panel stays in L1 while every row of the block passes by it.
void multiply_block(const Block<float>& block) {
  static constexpr auto functions =
      tile_functions(std::make_integer_sequence<int, tile_rows * panel_vectors>{});
  const int64_t tiles = ceil_div(block.rows, tile_rows);
  Tile tile{0, 0, 0, block.b, nullptr, ceil_div(unroll * width, tiles)};
  for (; tile.column < block.columns; tile.column += width, tile.panel += block.panel_stride) {
    tile.columns = std::min(width, block.columns - tile.column);
    const bool is_last = tile.column + width >= block.columns;
    tile.prefetch = is_last ? block.b + (block.depth * width) : tile.panel + block.panel_stride;
    for (tile.row = 0; tile.row < block.rows;) {
      // One or two rows cannot hide the adder's latency, so seven or eight are halved.
      const int64_t left = block.rows - tile.row;
      const int64_t rows =
          left > tile_rows && left <= tile_rows + 2 ? 4 : std::min(left, tile_rows);
      functions[((rows - 1) * panel_vectors) + ((tile.columns - 1) / lanes)](block, tile);
      tile.row += rows;
      tile.prefetch += block.depth / unroll * tile.prefetch_step;
    }
  }
}

int64_t columns_per_panel() { return width; }

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace tandem::cpu_backend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu_backend {

HWY_EXPORT(multiply_block);
HWY_EXPORT(columns_per_panel);
HWY_EXPORT(target_name);

void multiply(const Block<float>& block) { HWY_DYNAMIC_DISPATCH(multiply_block)(block); }

int64_t panel_width() { return HWY_DYNAMIC_DISPATCH(columns_per_panel)(); }

const char* instruction_set() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace tandem::cpu_backend
#endif
