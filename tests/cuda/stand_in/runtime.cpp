// Memory, streams, events and graphs.
#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <utility>

#include "tandem/runtime/half.h"
#include "tandem/tests/cuda/stand_in/machine.h"

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name):
// NVIDIA's names
struct CUgraphNode_st {
  std::function<void()> work;
  bool is_launch;
};

struct CUgraph_st {
  int gpu;
  std::vector<std::shared_ptr<CUgraphNode_st>> nodes;
  bool is_broken = false;
  cudaGraphNode_t newest = nullptr;
};

struct CUgraphExec_st {
  int gpu;
  std::vector<std::function<void()>> work;
  std::vector<std::weak_ptr<CUgraphNode_st>> origins;
};

struct CUstream_st {
  int gpu;
  std::deque<std::function<void()>> queue = {};
  int64_t done = 0;
  CUgraph_st* capture = nullptr;
};

struct CUevent_st {
  int gpu;
  bool is_timed;
  cudaStream_t stream = nullptr;
  int64_t position = 0;
};

namespace stand_in {
namespace {

constexpr uintptr_t first_address = uintptr_t{1} << 45U;
constexpr size_t guard_bytes = 256;

struct Block {
  int gpu;
  size_t bytes;
  std::shared_ptr<std::vector<std::byte>> memory;  // With a guard at each end, and NaN at first.

  bool has_whole_guards() const {
    const auto is_whole = [](const std::byte* guard) {
      return std::count(guard, guard + guard_bytes, std::byte{0xff}) == guard_bytes;
    };
    return is_whole(memory->data()) && is_whole(memory->data() + guard_bytes + bytes);
  }
};

struct State {
  std::map<uintptr_t, Block> blocks;
  std::map<uintptr_t, size_t> pinned;
  std::vector<cudaStream_t> streams;
  std::vector<Block> touched;
  uintptr_t next_address = first_address;
  size_t used = 0;
  int64_t queued_at_last_wait = 0;
};

State& state() {
  static auto* const only = new State;
  return *only;
}

thread_local int current_gpu = 0;
thread_local bool has_context = false;
thread_local CUgraph_st* own_capture = nullptr;

void run_until(cudaStream_t stream, int64_t position) {
  forbid_in_capture();
  for (; stream->done < position; ++stream->done) {
    const std::function<void()> work = std::move(stream->queue.front());
    stream->queue.pop_front();
    work();
  }
}

void drain(cudaStream_t stream) { run_until(stream, stream->done + std::ssize(stream->queue)); }

bool is_pinned(const void* address, size_t bytes) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  const auto block = state().pinned.upper_bound(at);
  return block != state().pinned.begin() &&
         at + bytes <= std::prev(block)->first + std::prev(block)->second;
}

std::byte* pinned_at(const void* address, size_t bytes) {
  require(is_pinned(address, bytes),
          "the host's side of an asynchronous copy is not pinned memory");
  return static_cast<std::byte*>(const_cast<void*>(address));
}

// Afterwards, the blocks that have been found for it are checked.
std::function<void()> with_guards(std::function<void()> work) {
  return [work = std::move(work), touched = std::exchange(state().touched, {})] {
    work();
    for (const Block& block : touched)
      require(block.has_whole_guards(), "a write missed its block");
  };
}

cudaError_t call(const auto& body) { return answer(cudaErrorInvalidValue, body); }

}  // namespace

std::recursive_mutex& mutex() {
  static auto* const only = new std::recursive_mutex;
  return *only;
}

std::string& last_refusal() {
  static thread_local std::string text;
  return text;
}

Counts& counts() {
  static Counts only{};
  return only;
}

bool is_device_address(const void* address) {
  return reinterpret_cast<uintptr_t>(address) / first_address == 1;
}

std::byte* memory_at(const void* address, size_t bytes) {
  require(is_device_address(address), "a host or null pointer is given as a device pointer");
  const auto at = reinterpret_cast<uintptr_t>(address);
  const auto after = state().blocks.upper_bound(at);
  require(after != state().blocks.begin(), "a device pointer lies in no live block");
  const auto& [start, block] = *std::prev(after);
  require(at + bytes <= start + block.bytes, "device memory lies outside every live block");
  require(block.gpu == current_gpu, "device memory belongs to another GPU");
  state().touched.push_back(block);
  return block.memory->data() + guard_bytes + (at - start);
}

void* reachable(const void* address) {
  return is_pinned(address, 1) ? const_cast<void*>(address) : memory_at(address, 0);
}

int64_t queued_work() {
  int64_t count = 0;
  for (cudaStream_t stream : state().streams) count += std::ssize(stream->queue);
  return count;
}

int64_t queued_at_last_wait() { return state().queued_at_last_wait; }

void forbid_in_capture() {
  if (own_capture != nullptr) own_capture->is_broken = true;
  require(own_capture == nullptr, "a capturing thread may not allocate, free or wait");
}

void require_live(cudaStream_t stream) {
  require(std::ranges::count(state().streams, stream) == 1,
          "the stream is the default one, or has ended");
}

void enqueue(cudaStream_t stream, std::function<void()> work, bool is_launch) {
  std::function<void()> checked = with_guards(std::move(work));
  require(has_context, "this thread has set no GPU");
  require_live(stream);
  require(stream->gpu == current_gpu, "the stream belongs to another GPU");
  if (stream->capture != nullptr) {
    stream->capture->nodes.push_back(
        std::make_shared<CUgraphNode_st>(CUgraphNode_st{std::move(checked), is_launch}));
    return;
  }
  require(own_capture == nullptr,
          "a capturing thread's work goes to another stream, and is left out");
  stream->queue.emplace_back(std::move(checked));
  if (stream->queue.size() > 1024) run_until(stream, stream->done + 1);
}

size_t Elements::size_of(cudaDataType type) {
  return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2;
}

namespace {

auto visit_type(const Elements& elements, const auto& visit) {
  switch (elements.type) {
    case CUDA_R_64F: return visit(reinterpret_cast<double*>(elements.data));
    case CUDA_R_32F: return visit(reinterpret_cast<float*>(elements.data));
    case CUDA_R_16F: return visit(reinterpret_cast<tandem::Half*>(elements.data));
    default: return visit(reinterpret_cast<tandem::BFloat16*>(elements.data));
  }
}

}  // namespace

double Elements::get(int64_t index) const {
  return visit_type(*this, [&](const auto* values) -> double { return values[index]; });
}

void Elements::set(int64_t index, double value) const {
  visit_type(*this, [&]<class T>(T* values) {
    values[index] = T(static_cast<std::conditional_t<std::is_class_v<T>, float, T>>(value));
  });
}

double rounded_to_tf32(double value) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(value)) & ~0x1fffU);
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return last_refusal().c_str(); }

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] { *count = gpu_count; });
}
cudaError_t cudaGetDevice(int* gpu) {
  return call([&] { *gpu = current_gpu; });
}

cudaError_t cudaSetDevice(int gpu) {
  return call([&] {
    require(gpu >= 0 && gpu < gpu_count, "there is no such GPU");
    current_gpu = gpu;
    has_context = true;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*gpu*/) {
  *properties = {};
  std::ranges::copy(std::string_view("a stand-in on the host, not a GPU"), properties->name);
  properties->major = 9;
  properties->multiProcessorCount = 2;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return call([&] {
    forbid_in_capture();
    if (bytes > memory_limit - state().used) return cudaErrorMemoryAllocation;
    const uintptr_t start =
        std::exchange(state().next_address, state().next_address + ((bytes | 0x1ffU) + 0x101));
    state().blocks[start] = {
        current_gpu, bytes,
        std::make_shared<std::vector<std::byte>>(bytes + (2 * guard_bytes), std::byte{0xff})};
    state().used += bytes;
    ++counts().mallocs;
    *address = reinterpret_cast<void*>(start);  // NOLINT(performance-no-int-to-ptr)
    return cudaSuccess;
  });
}

cudaError_t cudaFree(void* address) {
  return call([&] {
    std::ranges::for_each(state().streams, drain);
    const auto block = state().blocks.extract(reinterpret_cast<uintptr_t>(address));
    require(!block.empty(), "it is not a live block");
    state().used -= block.mapped().bytes;
    std::ranges::fill(*block.mapped().memory,
                      std::byte{0});  // A graph that still uses it finds no guards.
  });
}

cudaError_t cudaMallocHost(void** address, size_t bytes) {
  return call([&] {
    forbid_in_capture();
    *address = new std::byte[bytes];
    state().pinned[reinterpret_cast<uintptr_t>(*address)] = bytes;
  });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return call([&] {
    std::byte* to = (kind == cudaMemcpyDeviceToHost ? pinned_at : memory_at)(target, bytes);
    const std::byte* from = (kind == cudaMemcpyHostToDevice ? pinned_at : memory_at)(source, bytes);
    require(to + bytes <= from || from + bytes <= to, "the two sides of a copy overlap");
    require(own_capture == nullptr || kind == cudaMemcpyDeviceToDevice,
            "a captured transfer would go stale");
    ++counts().copies;
    enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  });
}

cudaError_t cudaMemsetAsync(void* target, int byte, size_t bytes, cudaStream_t stream) {
  return call([&] {
    enqueue(stream, [=, to = memory_at(target, bytes)] { std::memset(to, byte, bytes); });
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return call([&] {
    require(flags == cudaStreamNonBlocking,
            "a blocking stream would disturb the host's default one");
    *stream = state().streams.emplace_back(new CUstream_st{current_gpu});
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call([&] {
    require(stream->capture == nullptr && std::erase(state().streams, stream) == 1,
            "the stream is capturing, or has ended");
    drain(stream);
    delete stream;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call([&] {
    ++counts().waits;
    state().queued_at_last_wait = queued_work();
    drain(stream);
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call([&] { *event = new CUevent_st{current_gpu, (flags & cudaEventDisableTiming) == 0}; });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call([&] { delete event; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call([&] {
    require(stream->capture == nullptr, "a captured event cannot be waited for");
    require(event->gpu == stream->gpu, "the event belongs to another GPU");
    event->stream = stream;
    event->position = stream->done + std::ssize(stream->queue);
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] {
    ++counts().event_waits;
    state().queued_at_last_wait = queued_work();
    if (event->stream != nullptr) run_until(event->stream, event->position);
  });
}

// A microsecond for each piece of work, so that tests can count what was timed.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    for (cudaEvent_t event : {start, end})
      require(event->is_timed && event->stream != nullptr && event->stream->done >= event->position,
              "an event is not timed, or not done");
    *milliseconds = static_cast<float>(end->position - start->position) / 1000;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return call([&] {
    require(stream != nullptr && stream->capture == nullptr && own_capture == nullptr,
            "the stream cannot capture");
    require(mode == cudaStreamCaptureModeThreadLocal,
            "a global capture would forbid other threads' calls");
    own_capture = stream->capture = new CUgraph_st{stream->gpu, {}};
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return call([&] {
    *graph = nullptr;
    require(own_capture != nullptr && stream->capture == own_capture,
            "this thread did not begin the capture");
    std::unique_ptr<CUgraph_st> recorded(std::exchange(own_capture, nullptr));
    stream->capture = nullptr;
    require(!recorded->is_broken, "the capture was broken");
    ++counts().captures;
    *graph = recorded.release();
  });
}

#if CUDART_VERSION < 13000
#undef cudaStreamGetCaptureInfo
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#endif
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  return call([&] {
    require(edges != nullptr && nodes != nullptr, "a query without the edges' data may be lossy");
    CUgraph_st* graph = stream->capture;
    *status = graph != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    *count = graph != nullptr && !graph->nodes.empty() ? 1 : 0;
    if (*count != 0) *nodes = &(graph->newest = graph->nodes.back().get());
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call([&] { delete graph; });
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return call([&] { delete executable; });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return call([&] {
    *executable = new CUgraphExec_st{graph->gpu, {}, {graph->nodes.begin(), graph->nodes.end()}};
    for (const auto& node : graph->nodes) (*executable)->work.push_back(node->work);
  });
}

// It changes no launch of the graph that is queued already.
cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t executable, cudaGraphNode_t node,
                                             const cudaKernelNodeParams* params) {
  return call([&] {
    const auto origin = std::ranges::find(executable->origins, node,
                                          [](const auto& own) { return own.lock().get(); });
    require(node != nullptr && origin != executable->origins.end(),
            "the node is not in a live graph that this one was made from");
    require(node->is_launch && !refuses_updates, "the node cannot be updated");
    require(executable->gpu == current_gpu, "the graph belongs to another GPU");
    executable->work[origin - executable->origins.begin()] = with_guards(launch_of(*params));
    ++counts().updates;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call([&] {
    require(executable->gpu == stream->gpu, "the graph belongs to another GPU");
    ++counts().replays;
    enqueue(stream, [all = executable->work] {
      for (const auto& work : all) work();
    });
  });
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
