// The tile is one row of C by eight vectors. A word of bits says which of the row's next depths are
// not zero, and the tile visits only those. It loads a vector of B for every multiply-add, so that
// word's part of B stays in L1 while all the rows pass by it.
#include "tandem/ops/cpu/gemm/sparse.h"

#include <bit>

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/gemm/sparse.cpp"
#include "tandem/ops/cpu/gemm/epilogue_vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

constexpr int tile_vectors = 8;
constexpr int64_t tile_columns = tile_vectors * lanes;
constexpr int64_t width = panel_vectors * lanes;

// A word's part of B takes at most 16 KiB.
constexpr int64_t word_depth = std::min<int64_t>(4096 / tile_columns, 64);
constexpr int64_t max_words = 512 / word_depth;
constexpr int64_t max_rows = max_block_rows;

// What a term of the dense tile costs, in terms of this one, which loads more. Beyond AVX2 that has
// not been timed, and this is a low guess.
constexpr double dense_term_cost = HWY_TARGET == HWY_AVX2 ? 0.83 : 0.5;
// What a row costs in each sweep, besides its terms.
constexpr int64_t row_cost = 6;
constexpr double most_density = dense_term_cost - (double{row_cost} / word_depth);

using Word = uint64_t;
using Words = std::array<std::array<Word, max_rows>, max_words>;
using Sums = std::array<Vector, tile_vectors>;

// A NaN is not zero.
HWY_INLINE auto are_nonzero(const float* values) {
  return hn::Not(hn::Eq(hn::LoadU(Tag{}, values), hn::Zero(Tag{})));
}

HWY_INLINE Word nonzero_bits(const float* values) {
  std::array<uint8_t, 8> bytes{};
  hn::StoreMaskBits(Tag{}, are_nonzero(values), bytes.data());
  return bytes[0] | (Word{bytes[1]} << 8U);
}

HWY_INLINE Word word_of(const float* values, int64_t stride, int64_t count) {
  Word word = 0;
  int64_t k = 0;
  if (stride == 1 && count == word_depth) {
#pragma GCC unroll 16
    for (; k < word_depth; k += lanes) word |= nonzero_bits(values + k) << k;
    return word;
  }
  for (; stride == 1 && k + lanes <= count; k += lanes) word |= nonzero_bits(values + k) << k;
  for (; k < count; ++k) word |= Word{values[k * stride] != 0} << k;
  return word;
}

// For a vector of rows that lie side by side.
HWY_INLINE void words_of(const float* values, int64_t stride, int64_t count, Word* words) {
  const hn::RebindToUnsigned<Tag> d;
  std::array<std::array<uint32_t, lanes>, 2> halves;
  for (int64_t half = 0; half < 2; ++half) {
    auto bits = hn::Zero(d);
#pragma GCC unroll 4
    for (int64_t k = std::min(count, (half + 1) * 32); k-- > half * 32;) {
      const auto mask = hn::RebindMask(d, are_nonzero(values + (k * stride)));
      bits = hn::Sub(hn::Add(bits, bits), hn::VecFromMask(d, mask));
    }
    hn::StoreU(bits, d, halves[half].data());
  }
  for (int64_t i = 0; i < lanes; ++i) words[i] = halves[0][i] | (Word{halves[1][i]} << 32U);
}

// A few runs along A's memory tell at little cost that it has few zeros.
bool seems_sparse(const Block<float>& block) {
  constexpr int64_t samples = 8;
  constexpr int64_t run = 16;
  const bool by_rows = block.a.column_stride == 1;
  const int64_t lines = by_rows ? block.size.rows : block.size.depth;
  const int64_t length = by_rows ? block.size.depth : block.size.rows;
  const int64_t pitch = by_rows ? block.a.row_stride : block.a.column_stride;
  size_t count = 0;
  for (int64_t i = 0; i < samples; ++i) {
    const float* first =
        block.a.data + (lines * i / samples * pitch) + ((length - run) * i / samples);
    for (int64_t k = 0; k < run; k += lanes) count += hn::CountTrue(Tag{}, are_nonzero(first + k));
  }
  return static_cast<double>(count) <= (most_density + 0.05) * samples * run;
}

// Gives the count of bits.
int64_t find_words(MatrixView<float> a, int64_t rows, int64_t depth, Words& words) {
  const int64_t count = ceil_div(depth, word_depth);
  const auto depth_of = [&](int64_t w) { return std::min(word_depth, depth - (w * word_depth)); };
  const auto at = [&](int64_t row, int64_t w) {
    return a.data + (row * a.row_stride) + (w * word_depth * a.column_stride);
  };
  const int64_t whole = a.row_stride == 1 ? rows / lanes * lanes : 0;
  for (int64_t w = 0; w < count; ++w) {
    for (int64_t row = 0; row < whole; row += lanes)
      words_of(at(row, w), a.column_stride, depth_of(w), &words[w][row]);
  }
  int64_t bits = 0;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t w = 0; w < count; ++w) {
      if (row >= whole) words[w][row] = word_of(at(row, w), a.column_stride, depth_of(w));
      bits += std::popcount(words[w][row]);
    }
  }
  return bits;
}

// One word's depths of all the rows, for one tile's columns.
struct Sweep {
  const Word* words;
  int64_t rows, depth;
  MatrixView<float> a;
  const float* b;
  const float* next_b;
  const int64_t* row_offsets;
  int64_t column;
  Sums* partial;  // Each row's sums between sweeps.
  bool is_first, is_last;
};

using Panels = std::array<const float*, tile_vectors / panel_vectors>;

template <int Index>
HWY_INLINE Vector load_b(const Panels& panels, int64_t k) {
  return hn::LoadU(Tag{},
                   panels[Index / panel_vectors] + (k * width) + (Index % panel_vectors * lanes));
}

// Zero times an infinity is not zero, so then no depth is passed over. This also brings B into L1.
template <int... Index>
HWY_INLINE Word forced_depths(const Panels& panels, int64_t depth) {
  Sums sums{load_b<Index>(panels, 0)...};
  for (int64_t k = 1; k < depth; ++k) sums = {hn::Add(sums[Index], load_b<Index>(panels, k))...};
  Vector total = hn::Zero(Tag{});
  ((total = hn::Add(total, sums[Index])), ...);
  return hn::AllTrue(Tag{}, hn::IsFinite(total)) ? 0 : ~Word{0} >> (64 - depth);
}

// Adds the terms of the word's first `Count` bits, and clears those.
template <int Count, int... Index>
HWY_INLINE void add_terms(Sums& sums, Word& word, const float* a, int64_t stride,
                          const Panels& panels) {
#pragma GCC unroll 16
  for (int i = 0; i < Count; ++i, word &= word - 1) {
    const int64_t k = std::countr_zero(word);
    const Vector value = hn::Set(Tag{}, a[k * stride]);
    ((sums[Index] = hn::MulAdd(value, load_b<Index>(panels, k), sums[Index])), ...);
  }
}

HWY_INLINE void prefetch_outputs(const Block<float>& block, int64_t offset) {
  constexpr int64_t line = 16;
  for (const float* operand :
       std::array<const float*, 3>{block.c.data, block.finish.addend, block.finish.skip}) {
    for (int64_t i = 0; operand != nullptr && i < tile_columns; i += line)
      __builtin_prefetch(operand + offset + i);
  }
}

// The end of each row's loop is mispredicted. So the next row starts on its terms at once, and the
// fetching comes after those, while they keep the multipliers busy. A row fetches `lines` ahead.
template <int... Index>
HWY_NOINLINE void run_sweep(const Block<float>& block, const Sweep& given, int64_t lines) {
  const Sweep sweep = given;
  const int64_t panel_stride = block.b.panel_stride;
  const int64_t stride = sweep.a.column_stride;
  const int64_t last_row = sweep.rows - 1;
  Panels panels;
  for (size_t i = 0; i < panels.size(); ++i) panels[i] = sweep.b + (i * panel_stride);
  const Word forced = forced_depths<Index...>(panels, sweep.depth);
  const int64_t step = word_depth * width / sweep.rows;
  const float* next_b = sweep.next_b;
  Word next_word = sweep.words[0] | forced;
  Upcoming upcoming;
  for (int64_t row = 0; row < sweep.rows; ++row, next_b += step) {
    Sums sums{(static_cast<void>(Index), hn::Zero(Tag{}))...};
    if (!sweep.is_first) sums = {sweep.partial[row][Index]...};
    const float* a = sweep.a.data + (row * sweep.a.row_stride);
    Word word = std::exchange(next_word, sweep.words[std::min(row + 1, last_row)] | forced);
    if (std::popcount(word) >= word_depth / 8)
      add_terms<word_depth / 8, Index...>(sums, word, a, stride, panels);

    for (size_t i = 0; i < panels.size(); ++i)
      __builtin_prefetch(next_b + (i * panel_stride), 0, 2);
    if (lines != 0) {
      const int64_t due = lines - upcoming.lines();
      upcoming.fetch(lines);
      if (due > 0) {
        upcoming = block.ahead->take(due + (lines * (last_row - row)));
        upcoming.fetch(due);
      }
    }
    if (sweep.is_last)
      prefetch_outputs(block, sweep.row_offsets[std::min(row + 2, last_row)] + sweep.column);

    if (std::popcount(word) >= word_depth / 4)
      add_terms<word_depth / 4, Index...>(sums, word, a, stride, panels);
    while (word != 0) add_terms<1, Index...>(sums, word, a, stride, panels);
    if (sweep.is_last) {
      finish_tile<tile_vectors, Index...>(Tag{}, sums, block.finish, block.c.data,
                                          sweep.row_offsets + row, sweep.column);
    } else {
      ((sweep.partial[row][Index] = sums[Index]), ...);
    }
  }
}

int64_t multiply_columns(const Block<float>& block) {
  const auto [rows, all_columns, depth] = block.size;
  const int64_t columns = all_columns / tile_columns * tile_columns;
  if (lanes < 4 || columns == 0 || rows > max_rows || depth < 16 ||
      depth > max_words * word_depth || (block.a.row_stride != 1 && block.a.column_stride != 1) ||
      !seems_sparse(block))
    return 0;
  Words words;
  const int64_t count = ceil_div(depth, word_depth);
  const int64_t cost =
      find_words(block.a, rows, depth, words) + (row_cost * rows * count) + (2 * depth);
  if (static_cast<double>(cost) > dense_term_cost * static_cast<double>(rows * depth)) return 0;

  const int64_t tile_stride = tile_columns / width * block.b.panel_stride;
  std::array<Sums, max_rows> partial;
  const int64_t lines =
      block.ahead == nullptr ? 0 : block.ahead->lines_for(tile_columns * ceil_div(depth, count));
  const float* b = block.b.first;
  for (int64_t column = 0; column < columns; column += tile_columns, b += tile_stride) {
    for (int64_t w = 0, k = 0; w < count; ++w, k += word_depth) {
      const bool is_last = w + 1 == count;
      const float* next_b = !is_last                          ? b + ((k + word_depth) * width)
                            : column + tile_columns < columns ? b + tile_stride
                            : block.b.next != nullptr         ? block.b.next
                                                              : block.b.first + (depth * width);
      run_sweep<0, 1, 2, 3, 4, 5, 6, 7>(
          block,
          {words[w].data(),
           rows,
           std::min(word_depth, depth - k),
           {block.a.data + (k * block.a.column_stride), block.a.row_stride, block.a.column_stride},
           b + (k * width),
           next_b,
           block.c.row_offsets,
           column,
           partial.data(),
           w == 0,
           is_last},
          lines);
    }
  }
  return columns;
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
int64_t multiply_sparse(const Block<float>& block) {
  return TANDEM_WIDEST(multiply_columns)(block);
}
#endif

}  // namespace tandem::cpu_backend
