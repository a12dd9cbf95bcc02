#include "tandem/ops/cpu/index/strided_copy.h"

#include <cstring>

#include "tandem/ops/cpu/kernels.h"
#include "tandem/runtime/parallel.h"

namespace tandem::cpu_backend {

StridedCopy::StridedCopy(const Shape& shape, const Spec& source, const Spec& target, int threads)
    : loops_(shape, target.memory_order(), {source.strides(), target.strides()}),
      element_bytes_(size_of(source.dtype())),
      parts_(useful_parts(threads, loops_.count())) {}

void StridedCopy::operator()(const void* source, void* target) const {
  visit_bits(element_bytes_, [&]<class T>() {
    const int64_t source_step = loops_.stride(0);
    const int64_t target_step = loops_.stride(1);
    parallel_for(parts_, loops_.count(), [&](int64_t begin, int64_t end, int) {
      loops_.for_each_run<2>(begin, end, [&](const auto& offsets, int64_t length) {
        const T* from = static_cast<const T*>(source) + offsets[0];
        T* to = static_cast<T*>(target) + offsets[1];
        if (source_step == 1 && target_step == 1) {
          std::memcpy(to, from, length * sizeof(T));
        } else {
          for (int64_t i = 0; i < length; ++i) to[i * target_step] = from[i * source_step];
        }
      });
    });
  });
}

}  // namespace tandem::cpu_backend
