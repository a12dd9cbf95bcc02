#include "tandem/graph/control.h"

#include "tandem/ops/join.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {
namespace {

bool is_true(const char* op, const Tensor& flag) {
  if (flag.dtype() != boolean || flag.numel() != 1)
    fail("{}: the predicate is {}; give one bool, as from a comparison", op, flag.spec());
  return flag.item<bool>();
}

}  // namespace

std::pair<Flat, Flat> scan_flat(FlatStep step, Flat carry, Flat xs, std::optional<int64_t> steps) {
  const int64_t length = steps ? *steps : xs.tensors.at(0).size(0);
  Flat ys;
  PoolVector<TensorList> columns;
  for (int64_t i = 0; i < length; ++i) {
    Flat x = xs;
    for (Tensor& item : x.tensors) item = squeeze(slice(item, 0, i, i + 1), 0);
    std::tie(carry, ys) = step(std::move(carry), std::move(x));
    columns.resize(ys.tensors.size());
    for (size_t k = 0; k < columns.size(); ++k) columns[k].push_back(ys.tensors[k]);
  }
  for (size_t k = 0; k < columns.size(); ++k) ys.tensors[k] = stack(columns[k]);
  if (length <= 0) fail("scan: got {} steps; use 1 or more", length);
  return {std::move(carry), std::move(ys)};
}

Flat while_flat(FlatFunction proceeds, FlatFunction step, Flat start) {
  while (is_true("while_loop", proceeds(start).tensors.at(0))) start = step(std::move(start));
  return start;
}

Flat cond_flat(const Tensor& predicate, FlatFunction if_true, FlatFunction if_false) {
  return (is_true("cond", predicate) ? if_true : if_false)({});
}

}  // namespace tandem::detail
