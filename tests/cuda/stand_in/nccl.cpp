// Ranks exchange their buffers as files, in the folder that the unique id names.
#if TANDEM_NCCL
#include <nccl.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <thread>

#include "tandem/tests/cuda/stand_in/machine.h"

using namespace stand_in;
namespace fs = std::filesystem;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name):
// NVIDIA's names
struct ncclComm {
  fs::path folder;
  int rank, size, gpu;
  int calls = 0;

  // Every rank's `bytes`, in order. A rank that has read them all may be two calls ahead of none.
  std::vector<std::string> exchange(std::string_view bytes) {
    const auto name = [&](int call, int sender) {
      return folder / (std::to_string(call) + "-" + std::to_string(sender));
    };
    std::ofstream(name(-1, rank), std::ios::binary) << bytes;
    fs::rename(name(-1, rank), name(calls, rank));
    std::vector<std::string> all;
    for (int sender = 0; sender < size; ++sender) {
      while (!fs::exists(name(calls, sender))) std::this_thread::yield();
      std::ifstream file(name(calls, sender), std::ios::binary);
      all.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    }
    if (calls > 0) fs::remove(name(calls - 1, rank));
    ++calls;
    return all;
  }
};

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return answer(ncclSystemError, [&] {
    *id = {"nccl-XXXXXX"};  // In the test's own folder.
    require(mkdtemp(id->internal) != nullptr, "the stand-in needs a folder that it can write");
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* ranks, int size, ncclUniqueId id, int rank) {
  return answer(ncclInvalidUsage, [&] {
    require(fs::is_directory(id.internal), "every rank needs the id that one of them made");
    *ranks = new ncclComm{id.internal, rank, size, 0};
    cudaGetDevice(&(*ranks)->gpu);
    const std::string gpu = std::to_string((*ranks)->gpu);
    require(std::ranges::count((*ranks)->exchange(gpu), gpu) == 1, "two ranks cannot share a GPU");
  });
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t ranks, cudaStream_t stream) {
  return answer(ncclInvalidArgument, [&] {
    require(op == ncclSum && type >= ncclFloat16, "the stand-in only sums floats");
    const cudaDataType own = type == ncclFloat16   ? CUDA_R_16F
                             : type == ncclFloat32 ? CUDA_R_32F
                             : type == ncclFloat64 ? CUDA_R_64F
                                                   : CUDA_R_16BF;
    const size_t bytes = count * Elements::size_of(own);
    const std::string_view addend(reinterpret_cast<const char*>(memory_at(input, bytes)), bytes);
    const Elements sums{own, memory_at(output, bytes)};
    enqueue(stream, [=] {
      std::vector<std::string> all = ranks->exchange(addend);
      for (int64_t i = 0; i < static_cast<int64_t>(count); ++i) {
        double sum = 0;
        for (std::string& one : all)
          sum += Elements{own, reinterpret_cast<std::byte*>(one.data())}.get(i);
        sums.set(i, sum);
      }
    });
  });
}

ncclResult_t ncclCommAbort(ncclComm_t ranks) {
  delete ranks;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*status*/) { return last_refusal().c_str(); }
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
#endif
