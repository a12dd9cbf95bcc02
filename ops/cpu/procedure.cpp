// The kernel of a procedure: its machine code, or else an interpreter with the same bits.
#include <map>
#include <set>

#include "tandem/ops/cpu/codegen/machine_code.h"
#include "tandem/ops/cpu/elementwise/nest_interpreter.h"

namespace tandem::cpu_backend {
namespace {

using nests::Access;
using nests::Buffer;
using nests::Nest;
using nests::Procedure;
using nests::Statement;

// The pairs that a Procedure allows, where each point of that nest writes only what it has read.
std::vector<Kernel::Overwrite> safe_overwrites(const Procedure& procedure) {
  const bool has_rows = procedure.rows != 0;
  if (has_rows && procedure.rows % procedure.statements[0].count != 0) return {};
  const nests::Statements& statements =
      has_rows ? procedure.statements[0].body : procedure.statements;
  std::vector<const Nest*> last_readers(procedure.buffers.size());
  std::vector<const Nest*> first_writers(procedure.buffers.size());
  std::map<int, std::set<int64_t>> row_strides;  // By buffer.
  nests::for_each_nest(statements, [&](const Nest& nest, const auto&) {
    for (const Access& load : nest.loads) {
      last_readers[load.buffer] = &nest;
      if (has_rows) row_strides[load.buffer].insert(load.by_loop[0]);
    }
    for (const Access& store : nest.stores) {
      if (first_writers[store.buffer] == nullptr) first_writers[store.buffer] = &nest;
    }
  });
  std::set<std::pair<int, int>> pairs;
  for (const Statement& statement : statements) {
    const Nest& nest = statement.nest;
    const auto is_in_step = [&](int input, int output) {
      const auto matches = [&](Access load) {
        const int source = std::exchange(load.buffer, output);
        return source != input || std::ranges::all_of(nest.stores, [&](const nests::Store& store) {
                 return store.buffer != output || (load == store && store.reducer == nullptr);
               });
      };
      return row_strides[input].size() <= 1 &&
             ((nest.sizes.empty() && !has_rows) || std::ranges::all_of(nest.loads, matches));
    };
    for (const Access& store : nest.stores) {
      const Buffer& output = procedure.buffers[store.buffer];
      if (output.kind != Buffer::Kind::output || first_writers[store.buffer] != &nest) continue;
      for (const Access& load : nest.loads) {
        const Buffer& input = procedure.buffers[load.buffer];
        if (input.kind == Buffer::Kind::input && last_readers[load.buffer] == &nest &&
            input.spec == output.spec && is_in_step(load.buffer, store.buffer))
          pairs.emplace(output.place, input.place);
      }
    }
  }
  std::vector<Kernel::Overwrite> overwrites;
  overwrites.reserve(pairs.size());
  for (const auto& [output, input] : pairs) overwrites.push_back({output, input});
  return overwrites;
}

// `run(buffers, begin, end)` takes whole blocks of rows. So the last block may overlap the one
// before it, and then follows that on its thread.
KernelPtr kernel_of(const Procedure& procedure, int threads, int64_t bytes, auto run) {
  if (procedure.rows == 0)
    return make_kernel([run](const Buffers& buffers) { run(buffers, 0, 0); }, bytes);
  const int64_t rows = procedure.rows;
  const int64_t block = procedure.statements[0].count;
  const int parts = useful_parts(threads, procedure.flops, rows / block);
  const int64_t pitch = round_up(bytes, 64);
  const auto share = [=](const Buffers& buffers) {
    parallel_for(parts, rows / block, [&](int64_t begin, int64_t end, int part) {
      const Buffers own{buffers.inputs, buffers.outputs, buffers.workspace + (part * pitch)};
      run(own, begin * block, end * block);
      if (end == rows / block && rows % block != 0) run(own, rows - block, rows);
    });
  };
  return make_kernel(share, parts * pitch);
}

}  // namespace

KernelPtr prepare_procedure(const Procedure& procedure, int threads) {
  KernelPtr kernel;
  if (const auto code = codegen::MachineCode::of(procedure)) {
    kernel = kernel_of(procedure, threads, code->workspace_bytes,
                       [code](const auto&... arguments) { code->run(arguments...); });
  } else {
    const auto interpreter = std::make_shared<const NestInterpreter>(procedure);
    kernel = kernel_of(procedure, threads, interpreter->workspace_bytes(),
                       [interpreter](const auto&... arguments) { interpreter->run(arguments...); });
  }
  kernel->may_overwrite = safe_overwrites(procedure);
  return kernel;
}

}  // namespace tandem::cpu_backend
