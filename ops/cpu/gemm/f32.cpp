// The f32 register tile: up to six rows of C by one panel, held in vector registers for a whole
// block's depth.

#include "tandem/ops/cpu/gemm/sparse.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/gemm/f32.cpp"
#include "tandem/ops/cpu/gemm/epilogue_vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

constexpr int64_t width = panel_vectors * lanes;
constexpr int64_t unroll = 2;
// In one unrolled pass. With this many, two tiles fetch every cache line of the next panel.
constexpr int64_t prefetches = std::max<int64_t>(unroll * width / 32, 1);

struct Tile {
  int64_t row, column, columns;
  const float* panel;
  const float* prefetch;  // Part of the next panel, which is often still in main memory.
  int64_t prefetch_step;
  const char* upcoming = nullptr;  // The tile's part of the lookahead. In a burst, it would stall.
  int64_t upcoming_step = 0;
};

// Index counts the tile's vectors row by row. Folds over it unroll every loop, so each sum has a
// register of its own. With a pointer for every three rows, each address takes one instruction.
template <int Vectors, int... Index>
HWY_INLINE void accumulate(std::array<Vector, sizeof...(Index)>& sums,
                           std::array<const float*, 2>& a, int64_t row_stride, int64_t step,
                           const float*& b) {
  const std::array rows{take_step(a[0], step), take_step(a[1], step)};
  const float* columns = take_step(b, width);
  ((sums[Index] =
        hn::MulAdd(hn::Set(Tag{}, rows[Index / Vectors / 3][Index / Vectors % 3 * row_stride]),
                   hn::LoadU(Tag{}, columns + (Index % Vectors * lanes)), sums[Index])),
   ...);
}

template <int Vectors, int... Index>
HWY_INLINE void prefetch_tile(const float* matrix, const int64_t* row_offsets, int64_t column) {
  constexpr int64_t line = 16;
  ((Index % Vectors * lanes % line == 0 ? __builtin_prefetch(matrix + row_offsets[Index / Vectors] +
                                                             column + (Index % Vectors * lanes))
                                        : void()),
   ...);
}

// Finishes sums that lie in memory, `width` to a row, in ever narrower vectors. In a tile of fewer
// rows the last is repeated, which stores the same values again.
template <class D, int... Row>
HWY_NOINLINE void finish_columns(const Block<float>& block, const float* sums, int64_t rows,
                                 const int64_t* row_offsets, Range columns) {
  constexpr int64_t step = hn::MaxLanes(D{});
  const std::array offsets{row_offsets[std::min<int64_t>(Row, rows - 1)]...};
  for (; columns.size >= step;
       columns = {columns.begin + step, columns.size - step}, sums += step) {
    finish_tile<1, Row...>(D{},
                           {hn::LoadU(D{}, sums + (std::min<int64_t>(Row, rows - 1) * width))...},
                           block.finish, block.c.data, offsets.data(), columns.begin);
  }
  if constexpr (step > 1) {
    if (columns.size > 0)
      finish_columns<hn::Half<D>, Row...>(block, sums, rows, row_offsets, columns);
  }
}

template <int Vectors, int... Index>
void run_tile(const Block<float>& block, const Tile& tile) {
  const int64_t* row_offsets = block.c.row_offsets + tile.row;
  prefetch_tile<Vectors, Index...>(block.c.data, row_offsets, tile.column);
  for (const float* operand : {block.finish.addend, block.finish.skip}) {
    if (operand != nullptr && operand != block.c.data)
      prefetch_tile<Vectors, Index...>(operand, row_offsets, tile.column);
  }

  std::array<Vector, sizeof...(Index)> sums{(static_cast<void>(Index), hn::Zero(Tag{}))...};
  const int64_t row_stride = block.a.row_stride;
  const int64_t step = block.a.column_stride;
  std::array a{block.a.data + (tile.row * row_stride),
               block.a.data + ((tile.row + 3) * row_stride)};
  const float* b = tile.panel;
  const float* prefetch = tile.prefetch;
  const int64_t prefetch_step = tile.prefetch_step;
  const char* upcoming = tile.upcoming;
  const int64_t upcoming_step = tile.upcoming_step;
#pragma GCC unroll 1
  for (int64_t left = block.size.depth / unroll; left > 0; --left) {
    for (int64_t i = 0; i < prefetches; ++i)
      __builtin_prefetch(take_step(prefetch, prefetch_step), 0, 2);
    __builtin_prefetch(take_step(upcoming, upcoming_step), 0, 2);
    accumulate<Vectors, Index...>(sums, a, row_stride, step, b);
    accumulate<Vectors, Index...>(sums, a, row_stride, step, b);
  }
  if (block.size.depth % unroll != 0) accumulate<Vectors, Index...>(sums, a, row_stride, step, b);

  asm volatile("" ::: "memory");  // The addresses are found again, not kept through the loop.
  if (tile.columns == Vectors * lanes) {
    finish_tile<Vectors, Index...>(Tag{}, sums, block.finish, block.c.data, row_offsets,
                                   tile.column);
  } else {
    std::array<float, tile_rows * width> spilled;
    (hn::StoreU(sums[Index], Tag{},
                &spilled[(Index / Vectors * width) + (Index % Vectors * lanes)]),
     ...);
    finish_columns<Tag, 0, 1, 2, 3, 4, 5>(block, spilled.data(), sizeof...(Index) / Vectors,
                                          row_offsets, {tile.column, tile.columns});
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
  const int64_t tiles = ceil_div(block.size.rows, tile_rows);
  if (tiles == 0) return;
  // The tiles are even, because a short one cannot hide the adder's latency.
  const int64_t least_rows = block.size.rows / tiles;
  const int64_t taller_tiles = block.size.rows % tiles;
  const float* next_b =
      block.b.next != nullptr ? block.b.next : block.b.first + (block.size.depth * width);
  const int64_t passes = std::max<int64_t>(block.size.depth / unroll, 1);
  const int64_t lines =
      block.ahead == nullptr
          ? 0
          : block.ahead->lines_for(ceil_div(block.size.rows * block.size.columns * block.size.depth,
                                            tiles * ceil_div(block.size.columns, width)));
  const int64_t pass_share = lines == 0 ? 0 : ceil_div(Upcoming::line << 16, passes);
  Tile tile{0, 0, 0, block.b.first, nullptr, ceil_div(unroll * width, tiles * prefetches)};
  tile.upcoming = reinterpret_cast<const char*>(&tile);
  const bool fetches_a = !block.next_a.empty();
  if (fetches_a) {
    const int64_t fetches = tiles * ceil_div(block.size.columns, width) *
                            ceil_div(block.size.depth, unroll) * prefetches;
    tile.prefetch = reinterpret_cast<const float*>(block.next_a.data());
    tile.prefetch_step = ceil_div(std::ssize(block.next_a), fetches * int64_t{sizeof(float)});
  }
  for (; tile.column < block.size.columns;
       tile.column += width, tile.panel += block.b.panel_stride) {
    tile.columns = std::min(width, block.size.columns - tile.column);
    const bool is_last = tile.column + width >= block.size.columns;
    if (!fetches_a) tile.prefetch = is_last ? next_b : tile.panel + block.b.panel_stride;
    tile.row = 0;
    for (int64_t index = 0; index < tiles; ++index) {
      const int64_t rows = least_rows + (index < taller_tiles ? 1 : 0);
      if (lines != 0) {
        const Upcoming own = block.ahead->take(std::min(lines, passes));
        if (own.lines() != 0) tile.upcoming = own.address();
        tile.upcoming_step = ceil_div(own.lines() * pass_share, 1 << 16);
        block.ahead->fetch(lines - own.lines());
      }
      functions[((rows - 1) * panel_vectors) + ((tile.columns - 1) / lanes)](block, tile);
      tile.row += rows;
      tile.prefetch += block.size.depth / unroll * prefetches * tile.prefetch_step;
    }
  }
}

void pack_rows(const float* source, int64_t pitch, int64_t rows, int64_t count, float* panels,
               int64_t panel_stride) {
  for (; rows > 0; --rows, source += pitch, panels += width) {
    for (int64_t panel = 0; panel < count; ++panel) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < width; i += lanes)
        hn::StoreU(hn::LoadU(Tag{}, source + (panel * width) + i), Tag{},
                   panels + (panel * panel_stride) + i);
    }
  }
}

int64_t columns_per_panel() { return width; }

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

TANDEM_END_PER_TARGET

#if HWY_ONCE
void multiply(const Block<float>& block) {
  const int64_t done = block.size.rows < least_sparse_rows ? 0 : multiply_sparse(block);
  if (done != block.size.columns)
    TANDEM_WIDEST(multiply_block)(done == 0 ? block : from_column(block, done));
}

void pack_whole_panels(const float* source, int64_t pitch, int64_t rows, int64_t count,
                       float* panels, int64_t panel_stride) {
  TANDEM_WIDEST(pack_rows)(source, pitch, rows, count, panels, panel_stride);
}

int64_t panel_width() { return TANDEM_WIDEST(columns_per_panel)(); }

const char* instruction_set() { return TANDEM_WIDEST(target_name)(); }
#endif

}  // namespace tandem::cpu_backend
