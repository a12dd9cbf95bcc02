#include "tandem/ops/cuda/compile/compiled_kernels.h"

#include <set>

#include "tandem/ops/cuda/compile/disk_cache.h"
#include "tandem/runtime/scoped.h"

namespace tandem::cuda_backend {
namespace {

// An entry on disk is a program. After these come the three parts of each kernel's source.
enum Field : uint8_t { setup_field, source_field, code_field, first_kernel_field };

struct Batch {
  const CompiledKernels* owner;
  std::vector<CompiledKernels::Entry*> entries = {};
};

thread_local Batch* open_batch = nullptr;

}  // namespace

CompiledKernels::Entry& CompiledKernels::request(KernelSource source) {
  std::unique_lock lock(mutex_);
  Entry& entry = *kernels_.try_emplace(std::move(source)).first;
  lock.unlock();
  if (open_batch != nullptr && open_batch->owner == this) {
    open_batch->entries.push_back(&entry);
  } else {
    kernel_of(entry);
  }
  return entry;
}

void CompiledKernels::build_together(const std::function<void()>& make_requests) {
  if (open_batch != nullptr && open_batch->owner == this) {
    make_requests();
    return;
  }
  Batch batch{this};
  {
    const detail::Override collects(open_batch, &batch);
    make_requests();
  }
  build(std::move(batch.entries));
}

void CompiledKernels::build(std::vector<Entry*> wanted) {
  std::erase_if(wanted, [](const Entry* entry) { return entry->second != nullptr; });
  if (wanted.empty()) return;
  const std::scoped_lock lock(mutex_);
  const DiskCache cache = DiskCache::of_user();
  const std::string setup = compiler_setup(architecture_);
  const auto key_of = [&](const KernelSource& source) {
    return setup + program_source({&source, 1});
  };
  std::set<const Entry*> seen;
  for (const Entry* entry : wanted) {
    if (entry->second == nullptr && seen.insert(entry).second)
      load_cached(cache.read(key_of(entry->first)), setup);
  }

  std::vector<KernelSource> missing;
  for (const Entry* entry : wanted) {
    if (entry->second == nullptr && seen.erase(entry) != 0) missing.push_back(entry->first);
  }
  if (missing.empty()) return;
  std::vector<std::string> fields{setup, program_source(missing)};
  fields.push_back(compile(fields[source_field], architecture_));
  load(missing, fields[code_field]);
  std::vector<std::string> keys;
  for (const KernelSource& source : missing) {
    keys.push_back(key_of(source));
    fields.insert(fields.end(), {source.file, source.params, source.body});
  }
  cache.write(keys, fields);
}

void CompiledKernels::load(const std::vector<KernelSource>& sources, const std::string& code) {
  const CurrentGpu current(gpu_);
  cudaLibrary_t library = nullptr;
  check(cudaLibraryLoadData(&library, code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "cudaLibraryLoadData");
  for (size_t i = 0; i < sources.size(); ++i) {
    cudaKernel_t kernel = nullptr;
    check(cudaLibraryGetKernel(&kernel, library, kernel_name(i).c_str()), "cudaLibraryGetKernel");
    if (auto& known = kernels_[sources[i]]; known == nullptr) known = kernel;
  }
}

// Only if this build would compile the very same text, in the very same way.
void CompiledKernels::load_cached(const std::vector<std::string>& fields,
                                  const std::string& setup) {
  if (fields.size() <= first_kernel_field || fields[setup_field] != setup) return;
  std::vector<KernelSource> sources;
  for (size_t i = first_kernel_field; i + 3 <= fields.size(); i += 3)
    sources.push_back({fields[i], fields[i + 1], fields[i + 2]});
  try {
    if (program_source(sources) == fields[source_field]) load(sources, fields[code_field]);
  } catch (const Error&) {
    return;  // It names a file that is gone, or the driver refuses it. So it is compiled again.
  }
}

}  // namespace tandem::cuda_backend
