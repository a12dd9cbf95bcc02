// Attention by a running softmax over blocks of keys (Milakov and Gimelshein, 2018).
#include <numeric>

#include "tandem/ops/attention.h"
#include "tandem/ops/cpu/attention/heads.h"

namespace tandem::cpu_backend {
namespace attending {
namespace {

// The running sums of some rows.
template <class T>
struct Sums {
  Sums(const Problem<T>& p, int64_t rows, Carver& carver)
      : values(carver.take<T>(rows * p.value_pitch)),
        largest(carver.take<T>(rows)),
        total(carver.take<T>(rows)) {}

  Sums from_row(const Problem<T>& p, int64_t row) const {
    Sums rest = *this;
    rest.values += row * p.value_pitch;
    rest.largest += row;
    rest.total += row;
    return rest;
  }

  T *values, *largest, *total;
};

template <class T>
void write_statistics(const Head<T>& head, int64_t row, T largest, T share) {
  auto* known = reinterpret_cast<T*>(head.row_of(statistics, row));
  known[0] = largest;
  known[1] = share;
}

// Zeros, but NaN in each column that has a value that is not finite.
template <class T>
void weigh_by_zeros(const Problem<T>& p, const Head<T>& head, T* sums) {
  std::array<T, 64> values;
  for (int64_t i = 0; i < p.keys; ++i) {
    for (int64_t first = 0; first < p.value_width; first += std::ssize(values)) {
      const int64_t count = std::min(std::ssize(values), p.value_width - first);
      head.read(value, i, {first, count}, values.data(), count);
      for (int64_t j = 0; j < count; ++j) sums[first + j] += 0 * values[j];
    }
  }
}

// For a row whose total is 0 or NaN. If it sees keys, but their scores are all -inf, it gets NaN,
// as from a softmax.
template <class T>
void finish_unweighted(const Problem<T>& p, const Head<T>& head, int64_t row, T largest, T total,
                       T* room) {
  const bool is_blind = total == 0 && !head.sees_any(row);
  const bool drops_nan = p.softmax == Softmax::without_nan;
  std::fill_n(room, p.value_width, is_blind || drops_nan ? 0 : std::numeric_limits<T>::quiet_NaN());
  if (drops_nan) weigh_by_zeros(p, head, room);
  head.write(output, row, room, p.value_width);
  write_statistics<T>(head, row, is_blind ? 0 : largest, is_blind ? 0 : 1 / total);
}

// Rows that are too few to fill a panel. Vectors lie along the width.
template <class T>
struct FewRows {
  void start() const {
    head.read_queries(rows, rows.size, queries);
    std::fill_n(sums.values, rows.size * p.value_pitch, T{0});
    std::fill_n(sums.largest, rows.size, hidden<T>);
    std::fill_n(sums.total, rows.size, T{0});
  }

  /// `next` is where the keys after the block lie.
  void add(Range block, const void* keys, const void* values, const void* next,
           const ScoreScratch<T>& s) const {
    const int64_t padded = round_up(block.size, p.routines.lanes);
    for_keys.score(queries, rows.size, {keys, block.size, p.pitch, values}, s.scores, block_keys);
    head.hide(rows, block, false, s);
    for (int64_t row = 0; row < rows.size; ++row) {
      T* const scores = s.scores + (row * block_keys);
      std::fill(scores + block.size, scores + padded, hidden<T>);
      const T shrink = p.routines.weigh_row(scores, padded, sums.largest[row], sums.total[row]);
      Head<T>::scale(sums.values + (row * p.value_pitch), p.value_pitch, shrink);
    }
    for_values.add_weighted(s.scores, block_keys, rows.size,
                            {values, block.size, p.value_pitch, next}, sums.values);
  }

  const Problem<T>& p;
  const Head<T>& head;
  Range rows;
  RowRoutines<T> for_keys, for_values;
  T* queries;
  Sums<T> sums;
};

template <class T>
void finish_rows(const Problem<T>& p, const Head<T>& head, Range rows, const Sums<T>& sums) {
  for (int64_t i = 0; i < rows.size; ++i) {
    T* const values = sums.values + (i * p.value_pitch);
    if (sums.total[i] > 0) {
      Head<T>::scale(values, p.value_width, 1 / sums.total[i]);
      head.write(output, rows.begin + i, values, p.value_width);
      write_statistics(head, rows.begin + i, sums.largest[i], 1 / sums.total[i]);
    } else {
      finish_unweighted(p, head, rows.begin + i, sums.largest[i], sums.total[i], values);
    }
  }
}

// Many rows. A task takes a band of them past each block of keys, a panel at a time.
template <class T>
class ByPanels final : public Kernel {
 public:
  ByPanels(const Problem<T>& problem, int threads)
      : p_(problem), parts_(p_.parts_for(threads, 1, p_.keys)) {
    // Each band reads all the keys and values, and its own rows should stay in L2.
    const int64_t longest_band = p_.pitch + p_.value_pitch <= 128 ? 512 : 256;
    const int64_t wanted = parts_ == 1 ? 1 : ceil_div(tasks_per_part * parts_, p_.heads);
    band_ = std::min(round_up(ceil_div(p_.rows, wanted), p_.panel), longest_band);
    part_bytes_ = Scratch(p_, band_, Carver()).bytes;
    workspace_bytes = parts_ * part_bytes_;
  }

  // Causal bands come longest first, so that the tasks that are left to steal are short.
  void run(const Buffers& buffers) const override {
    const int64_t bands = ceil_div(p_.rows, band_);
    share_tasks(parts_, p_.heads * bands, [&](int64_t task, int part) {
      const int64_t first = (bands - 1 - (task % bands)) * band_;
      attend(Head<T>(p_, buffers, task / bands), {first, std::min(band_, p_.rows - first)},
             Scratch(p_, band_, Carver(buffers.workspace + (part * part_bytes_))));
    });
  }

 private:
  struct Scratch : ScoreScratch<T> {
    Scratch(const Problem<T>& p, int64_t band, Carver carver)
        : ScoreScratch<T>(p, carver),
          rows(carver.take<T>(p.panel * std::max(p.pitch, p.value_pitch))),
          queries(carver.take<T>(band * p.pitch)),
          sums(p, band, carver),
          factors(carver.take<T>(p.panel)),
          bytes(carver.bytes()) {}

    T* rows;
    T* queries;  // In panels, as the sums are, but for a few last rows.
    Sums<T> sums;
    T* factors;
    int64_t bytes;
  };

  struct KeyBlock {
    Range range;
    const T *keys, *values;
    std::optional<T> magnitude = std::nullopt;  // Of the keys; NaN unless the values are finite.
  };

  void attend(const Head<T>& head, Range band, const Scratch& s) const {
    const int64_t panel = p_.panel;
    const auto rows_at = [&](int64_t i) {
      return Range{band.begin + i, std::min(panel, band.size - i)};
    };
    const int64_t last = (band.size - 1) / panel * panel;
    const int64_t in_panels = p_.are_few(rows_at(last)) ? last : band.size;
    const FewRows<T> rest{p_,
                          head,
                          {band.begin + in_panels, band.size - in_panels},
                          for_rows_,
                          for_rows_,
                          s.queries + (last * p_.pitch),
                          s.sums.from_row(p_, last)};
    rest.start();
    for (int64_t i = 0; i < in_panels; i += panel) {
      head.read_panel(query, rows_at(i), {0, p_.width}, s.rows, s.queries + (i * p_.pitch));
      for (int64_t j = 0; j < panel; ++j)
        s.factors[j] = j < rows_at(i).size ? head.scale_of(band.begin + i + j) : 0;
      p_.routines.scale_panel(s.queries + (i * p_.pitch), p_.width, s.factors);
      std::fill_n(s.sums.values + (i * p_.value_pitch), p_.value_width * panel, T{0});
      std::fill_n(s.sums.largest + i, panel, hidden<T>);
      std::fill_n(s.sums.total + i, panel, T{0});
    }

    const int64_t end = head.keys_of(band.begin + band.size - 1);
    for (int64_t first = 0; first < end; first += block_keys) {
      const Range keys{first, std::min(block_keys, end - first)};
      KeyBlock block{keys, head.block(key, keys, s.keys), head.block(value, keys, s.values)};
      for (int64_t i = 0; i < in_panels; i += panel)
        add_block(head, rows_at(i), s.queries + (i * p_.pitch), s.sums.from_row(p_, i), block, s);
      if (rest.rows.size != 0) rest.add(keys, block.keys, block.values, block.values, s);
    }

    for (int64_t i = 0; i < in_panels; i += panel)
      finish_panel(head, rows_at(i), s.sums.from_row(p_, i), s);
    finish_rows(p_, head, rest.rows, rest.sums);
  }

  // A causal or a padding mask puts a block's last keys so low that their weights are exactly 0.
  // They are left out where the operands' sizes prove that, so no result changes.
  void add_block(const Head<T>& head, Range rows, const T* queries, const Sums<T>& sums,
                 KeyBlock& block, const Scratch& s) const {
    constexpr T margin = 1000;  // Below the largest score, where an exponential is 0.
    const Range seen{
        block.range.begin,
        std::min(block.range.size, head.keys_of(rows.begin + rows.size - 1) - block.range.begin)};
    const auto add = [&](int64_t begin, int64_t end) {
      if (end <= begin) return;
      head.score_panel(rows, queries, {seen.begin + begin, end - begin},
                       block.keys + (begin * p_.pitch), s);
      p_.routines.weigh_panel(s.scores, end - begin, sums.largest, sums.total, s.factors);
      p_.routines.multiply({p_.value_width, p_.panel, end - begin,
                            block.values + (begin * p_.value_pitch), 1, p_.value_pitch, s.scores,
                            p_.panel, sums.values, p_.panel, true, s.factors});
    };
    if (!p_.is_matrix(mask) || seen.size <= 0 ||
        head.keys_above(rows, {seen.begin + seen.size - 1, 1}, -2 * margin) != 0)
      return add(0, seen.size);
    if (!block.magnitude) {
      block.magnitude =
          p_.routines.magnitude(block.keys, block.range.size * p_.pitch) +
          (0 * p_.routines.magnitude(block.values, block.range.size * p_.value_pitch));
    }
    const T bound = p_.routines.magnitude(queries, p_.width * p_.panel) * *block.magnitude *
                    static_cast<T>(p_.width);
    const T floor = -((3 * bound) + (2 * margin));
    const int64_t needed = std::isfinite(floor) ? head.keys_above(rows, seen, floor) : seen.size;
    add(0, needed);
    if (!std::all_of(sums.largest, sums.largest + rows.size,
                     [&](T score) { return score >= -(bound + margin); }))
      add(needed, seen.size);
  }

  void finish_panel(const Head<T>& head, Range rows, const Sums<T>& sums, const Scratch& s) const {
    for (int64_t i = 0; i < p_.panel; ++i) s.factors[i] = 1 / sums.total[i];
    p_.routines.scale_panel(sums.values, p_.value_width, s.factors);
    head.write_panel(output, rows, p_.value_width, sums.values, s.rows);
    for (int64_t i = 0; i < rows.size; ++i) {
      if (sums.total[i] > 0) {
        write_statistics(head, rows.begin + i, sums.largest[i], s.factors[i]);
      } else {
        finish_unweighted(p_, head, rows.begin + i, sums.largest[i], sums.total[i], s.rows);
      }
    }
  }

  Problem<T> p_;
  RowRoutines<T> for_rows_ = p_.routines.for_rows_of(p_.wide);
  int parts_;
  int64_t band_, part_bytes_;
};

// Only a few rows, as in decoding. Where the heads do not
// divide among the threads, each head's keys are cut into spans, whose sums are merged. All of this
// follows from the keys that are seen, so their capacity costs nothing.
template <class T>
class ByRows final : public Kernel {
 public:
  ByRows(const Problem<T>& problem, int threads)
      : p_(problem),
        threads_(p_.parts_for(threads, cost_of_reading, p_.keys)),
        for_keys_(routines_for(key)),
        for_values_(routines_for(value)) {
    Carver scratch;
    Scratch(p_, scratch);
    part_bytes_ = scratch.bytes();
    Carver sums;
    (void)Sums<T>(p_, p_.rows, sums);
    sums_bytes_ = sums.bytes();
    workspace_bytes = threads_ * (part_bytes_ + (2 * tasks_per_part * sums_bytes_));
  }

  void run(const Buffers& buffers) const override {
    int64_t longest = 0;
    for (int64_t i = 0; i < p_.heads; i += p_.key_heads)
      longest = std::max(longest, Head<T>(p_, buffers, i).keys_of(p_.rows - 1));
    const int64_t parts = p_.parts_for(threads_, cost_of_reading, longest);
    const int64_t spans =
        std::min(parts / std::gcd(parts, p_.heads), ceil_div(tasks_per_part * parts, p_.heads));
    const auto sums_at = [&](int64_t place) {
      Carver carver(buffers.workspace + (threads_ * part_bytes_) + (place * sums_bytes_));
      return Sums<T>(p_, p_.rows, carver);
    };
    share_tasks(static_cast<int>(parts), p_.heads * spans, [&](int64_t task, int part) {
      const Head<T> head(p_, buffers, task / spans);
      const int64_t seen = head.keys_of(p_.rows - 1);
      const int64_t span = round_up(ceil_div(seen, spans), p_.routines.lanes);
      const int64_t begin = task % spans * span;
      const Sums<T> sums = sums_at(spans == 1 ? part : task);
      Carver carver(buffers.workspace + (part * part_bytes_));
      const int64_t end = std::min(begin + span, seen);
      // The keys that the next task starts with.
      const void* afterwards =
          end < seen
              ? head.row_of(key, end)
              : Head<T>(p_, buffers, std::min((task / spans) + 1, p_.heads - 1)).row_of(key, 0);
      attend(head, begin, end, afterwards, Scratch(p_, carver), sums);
      if (spans == 1) finish_rows(p_, head, {0, p_.rows}, sums);
    });
    for (int64_t i = 0; i < p_.heads && spans > 1; ++i) {
      const Sums<T> sums = sums_at(i * spans);
      for (int64_t j = 1; j < spans; ++j) merge(sums, sums_at((i * spans) + j));
      finish_rows(p_, Head<T>(p_, buffers, i), {0, p_.rows}, sums);
    }
  }

 private:
  // Each key comes from memory, for only a few products.
  static constexpr int64_t cost_of_reading = 4;

  struct Scratch : ScoreScratch<T> {
    Scratch(const Problem<T>& p, Carver& carver)
        : ScoreScratch<T>(p, carver), queries(carver.take<T>(p.rows * p.pitch)) {}
    T* queries;
  };

  RowRoutines<T> routines_for(int operand) const {
    return p_.routines.for_rows_of(p_.layouts[p_.is_dense(operand) ? operand : statistics].dtype);
  }

  const void* block_of(const Head<T>& head, int operand, Range block, T* room) const {
    if (p_.is_dense(operand)) return head.row_of(operand, block.begin);
    return head.block(operand, block, room);
  }

  void attend(const Head<T>& head, int64_t begin, int64_t end, const void* afterwards,
              const Scratch& s, const Sums<T>& sums) const {
    const FewRows<T> rows{p_, head, {0, p_.rows}, for_keys_, for_values_, s.queries, sums};
    rows.start();
    if (begin >= end) return;
    const int64_t blocks = ceil_div(end - begin, block_keys);
    const int64_t step = round_up(ceil_div(end - begin, blocks), p_.routines.lanes);
    for (int64_t first = begin; first < end; first += step) {
      const Range block{first, std::min(step, end - first)};
      const void* next = first + step < end ? head.row_of(key, first + step) : afterwards;
      rows.add(block, block_of(head, key, block, s.keys), block_of(head, value, block, s.values),
               next, s);
    }
  }

  // The other span counts as one key, whose score is its largest.
  void merge(const Sums<T>& into, const Sums<T>& other) const {
    for (int64_t row = 0; row < p_.rows; ++row) {
      std::array<T, 16> scores;
      scores.fill(hidden<T>);
      scores[0] = other.largest[row];
      T unused = 0;
      const T shrink =
          p_.routines.weigh_row(scores.data(), p_.routines.lanes, into.largest[row], unused);
      into.total[row] = (into.total[row] * shrink) + (other.total[row] * scores[0]);
      for (int64_t i = row * p_.value_pitch; i < (row + 1) * p_.value_pitch; ++i)
        into.values[i] = (into.values[i] * shrink) + (other.values[i] * scores[0]);
    }
  }

  Problem<T> p_;
  int threads_;
  RowRoutines<T> for_keys_, for_values_;
  int64_t part_bytes_, sums_bytes_;
};

KernelPtr prepare_forward(const KernelRequest& request) {
  return visit_float(request.outputs[1].dtype(), [&]<class T>() -> KernelPtr {
    const Problem<T> problem(request);
    if (problem.has_few_rows()) return std::make_unique<ByRows<T>>(problem, request.threads);
    return std::make_unique<ByPanels<T>>(problem, request.threads);
  });
}

}  // namespace
}  // namespace attending

void add_attention(KernelTable& table) {
  add(table, attending::prepare_forward, {&ops::attention});
  add(table, attending::prepare_gradient, {&ops::attention_gradient});
}

}  // namespace tandem::cpu_backend
