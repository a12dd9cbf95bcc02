// From a procedure to instructions. Its variables become values, and phis of its loops.
#include <set>

#include "tandem/ops/cpu/codegen/nest_vectoriser.h"

namespace tandem::codegen {
namespace {

using nests::Access;
using nests::Nest;
using nests::Statement;
using Kind = Statement::Kind;

class Vectoriser {
 public:
  Vectoriser(const nests::Procedure& procedure, int vector_bytes)
      : scope_{procedure.buffers, vector_bytes}, last_loads_(procedure.buffers.size()) {
    nests::for_each_nest(procedure.statements, [&](const Nest& nest, const auto&) {
      ++nests_;
      for (const Access& load : nest.loads) last_loads_[load.buffer] = nests_;
    });
    nests_ = 0;
    add(procedure.statements);
  }

  Function finish() { return scope_.builder.finish(); }

 private:
  void add(const nests::Statements& statements) {
    for (const Statement& statement : statements) {
      if (statement.kind != Kind::nest) {
        add_loop(statement);
        continue;
      }
      ++nests_;
      add_nest(scope_, statement.nest);
    }
  }

  // A branch is a loop that ends after one turn.
  void add_loop(const Statement& loop) {
    std::vector<Id>& variables = scope_.variables;
    std::set<int> written;
    int end = nests_;
    nests::for_each_nest(loop.body, [&](const Nest& nest, const auto&) {
      ++end;
      for (const Access& store : nest.stores) {
        if (scope_.buffers[store.buffer].is_variable()) written.insert(store.buffer);
      }
    });
    const Lanes one(scope_.builder, 1, scope_.vector_bytes);
    std::vector<int> carried;
    if (loop.flag >= 0) carried.push_back(loop.flag);
    std::ranges::copy_if(written, std::back_inserter(carried), [&](int id) {
      return id != loop.flag && (variables[id] != none || last_loads_[id] > end);
    });
    const auto values = [&] {
      std::vector<Id> ids;
      ids.reserve(carried.size());
      for (const int id : carried) {
        ids.push_back(variables[id] != none
                          ? variables[id]
                          : one.number(0, scope_.buffers[id].spec.dtype()).parts[0]);
      }
      return ids;
    };
    const auto set = [&](const std::vector<Id>& ids) {
      for (size_t i = 0; i < ids.size(); ++i) variables[carried[i]] = ids[i];
    };
    set(scope_.builder.open(loop.kind, loop.count, values()));
    scope_.loops.push_back(&loop);
    add(loop.body);
    scope_.loops.pop_back();
    const std::vector<Id> lasts = scope_.builder.close(values());
    for (const int id : written) variables[id] = none;
    set(lasts);
  }

  Scope scope_;
  std::vector<int> last_loads_;  // By buffer: the number of the last nest that loads it.
  int nests_ = 0;
};

}  // namespace

Function vectorise(const nests::Procedure& procedure, int vector_bytes) {
  return Vectoriser(procedure, vector_bytes).finish();
}

}  // namespace tandem::codegen
