// tandem::mpi: a Communicator's transport, on MPI_COMM_WORLD.
#include <mpi.h>
#include <sched.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "tandem/models/parallel/internal/launcher.h"
#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

// MPI has no 16-bit floats.
template <class T>
MPI_Op rounding_sum() {
  MPI_Op op{};
  MPI_Op_create(
      [](void* addends, void* sums, int* count, MPI_Datatype*) {
        const auto* addend = static_cast<const T*>(addends);
        for (T& sum : std::span(static_cast<T*>(sums), *count))
          sum = T(static_cast<float>(sum) + static_cast<float>(*addend++));
      },
      1, &op);
  return op;
}

// Spinning threads on a shared core would each wait out the other's time slice.
void share_cores(MPI_Comm machine, int ranks) {
  cpu_set_t own{};
  sched_getaffinity(0, sizeof(own), &own);
  std::vector<cpu_set_t> all(ranks);
  MPI_Allgather(&own, sizeof(own), MPI_BYTE, all.data(), sizeof(own), MPI_BYTE, machine);
  const auto sharers = std::ranges::count_if(all, [&](cpu_set_t& other) {
    CPU_AND(&other, &other, &own);
    return CPU_COUNT(&other) > 0;
  });
  if (sharers > 1 && detail::context.settings.threads == 0)
    set_num_threads(std::clamp(CPU_COUNT(&own) / static_cast<int>(sharers), 1, num_threads()));
}

class World final : public Communicator {
 public:
  explicit World(bool ends_mpi) : Communicator(find_place()), ends_mpi_(ends_mpi) {
    MPI_Comm_dup(MPI_COMM_WORLD, &ranks_);  // Our messages never meet the program's.
    // MPI_Finalize calls this first, whoever calls that.
    int key = 0;
    MPI_Comm_create_keyval(
        MPI_COMM_NULL_COPY_FN,
        [](MPI_Comm, int, void* world, void*) {
          static_cast<const World*>(world)->leave();
          // Over UCX's TCP, MPICH 4.0 hangs if one rank disconnects while another is still in its
          // last call. Any further message would renew that race, so the ranks keep quiet instead.
          std::this_thread::sleep_for(std::chrono::milliseconds(100));
          return int{MPI_SUCCESS};
        },
        &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, this);
  }

  void end() const {
    int has_ended = 0;
    MPI_Finalized(&has_ended);
    // A forked child is no rank, and would wait for the others in its parent's place.
    if (ends_mpi_ && has_ended == 0 && process_ == getpid()) MPI_Finalize();
  }

  void abort(int status) const override { MPI_Abort(MPI_COMM_WORLD, status); }

 private:
  static Place find_place() {
    Place place{};
    MPI_Comm_rank(MPI_COMM_WORLD, &place.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &place.size);
    MPI_Comm machine{};
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
    int neighbours = 0;
    MPI_Comm_rank(machine, &place.local_rank);
    MPI_Comm_size(machine, &neighbours);
    share_cores(machine, neighbours);
    MPI_Comm_free(&machine);
    return place;
  }

  std::pair<MPI_Datatype, MPI_Op> reduction_of(DType dtype) const {
    switch (dtype) {
      case i32: return {MPI_UINT32_T, MPI_SUM};
      case i64: return {MPI_UINT64_T, MPI_SUM};
      case f16: return {MPI_UINT16_T, sum_f16_};
      case bf16: return {MPI_UINT16_T, sum_bf16_};
      case f32: return {MPI_FLOAT, MPI_SUM};
      case f64: return {MPI_DOUBLE, MPI_SUM};
      default: return {MPI_UINT8_T, MPI_SUM};
    }
  }

  void sum(void* values, int64_t count, DType dtype) const override {
    constexpr int64_t most_at_once = int64_t{1} << 27;
    const auto [type, op] = reduction_of(dtype);
    for (int64_t done = 0; done < count; done += most_at_once) {
      MPI_Request request{};
      MPI_Iallreduce(MPI_IN_PLACE, static_cast<std::byte*>(values) + (done * size_of(dtype)),
                     static_cast<int>(std::min(count - done, most_at_once)), type, op, ranks_,
                     &request);
      // MPI's own wait spins, and would keep a loader's threads off this core.
      for (int is_done = 0; MPI_Test(&request, &is_done, MPI_STATUS_IGNORE), is_done == 0;)
        std::this_thread::yield();
    }
  }

  bool ends_mpi_;
  pid_t process_ = getpid();
  MPI_Comm ranks_{};
  MPI_Op sum_f16_ = rounding_sum<Half>();
  MPI_Op sum_bf16_ = rounding_sum<BFloat16>();
};

const World* open_world() {
  int was_started = 0;
  int threading = 0;
  MPI_Initialized(&was_started);
  if (was_started == 0) MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threading);
  MPI_Query_thread(&threading);
  if (threading < MPI_THREAD_SERIALIZED)
    fail("mpi: async mode calls MPI from a worker; start it with MPI_THREAD_SERIALIZED or more");
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (const detail::Launch launch = detail::find_launch(); size < launch.least_ranks) {
    fail(
        "mpi: by {0}, {1} ranks{2} were launched, but each is alone; use the mpiexec of the MPI "
        "that Tandem was built with, or srun --mpi=pmi2 or pmix, or for separate runs unset {0}",
        launch.variable, launch.least_ranks, launch.may_have_more ? " or more" : "");
  }
  return new World(was_started == 0);
}

}  // namespace
}  // namespace tandem

const tandem::Communicator* tandem_open_mpi() {
  static const tandem::World* const world = tandem::open_world();
  std::atexit([] { world->end(); });
  return world;
}
