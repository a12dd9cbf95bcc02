// `bench fit` under mpiexec.
#include <iostream>

#include "tandem/tests/bench/program.h"

namespace {

constexpr const char* two_ranks = "timeout -v -k 5 100 '" MPIEXEC "' -n 2 ";
constexpr const char* over_tcp =
    "MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp UCX_TLS=tcp ";

bool has_mpi() {
  if (*MPIEXEC == 0) std::cout << "skipped: this build has no MPI\n";
  return *MPIEXEC != 0;
}

Values losses(const json& row) { return row.at("step_losses"); }

}  // namespace

TEST_CASE("two ranks take one's steps, also over TCP, and print one report") {
  if (!has_mpi()) return;
  const ScratchFolder folder;
  const std::string run =
      "fit mlp --data synthetic --samples 45 --batch 7 --epochs 2 --mode eager,async,replay,graph";
  const json alone = rows(folder, run);
  CHECK(alone[0].at("bytes_sent") == 0);
  constexpr int scores = 4 + 8;  // The loss in f32, and the accuracy in f64.
  for (const std::string network : {"", over_tcp}) {
    const json together = rows(folder, run, network + two_ranks);
    for (size_t mode = 0; mode < 4; ++mode) {
      CHECK(together[mode].at("ranks") == 2);
      CHECK(together[mode].at("bytes_sent") == 14 * ((4 * 101'770) + scores));
      CHECK(relative_error(losses(together[mode]), losses(alone[mode])) < 1e-4);
    }
  }
  CHECK(rows(folder, run + " --reduce-dtype bf16", two_ranks)[0].at("bytes_sent") ==
        14 * ((2 * 101'770) + scores));
}

TEST_CASE("a job over TCP ends, whichever rank leaves first") {
  if (!has_mpi()) return;
  const ScratchFolder folder;
  const std::string three_ranks = over_tcp + std::string("timeout -k 5 60 '" MPIEXEC "' -n 3 ");
  for (int attempt = 0; attempt < 3; ++attempt)
    CHECK(losses(rows(folder, "fit mlp --data synthetic --steps 2", three_ranks)[0]).size() == 2);
}

TEST_CASE("a checkpoint resumes on another number of ranks") {
  if (!has_mpi()) return;
  const ScratchFolder folder;
  const std::string run =
      "fit mlp --data synthetic --samples 30 --batch 8 --checkpoint saved --resume --log-dir logs "
      "--steps ";
  Values steps;
  for (const auto& [end, launcher] :
       {std::pair("3", two_ranks), std::pair("6", ""), std::pair("9", two_ranks)}) {
    for (const double loss : losses(rows(folder, run + end, launcher)[0])) steps.push_back(loss);
  }
  CHECK(relative_error(
            steps,
            losses(rows(folder, "fit mlp --data synthetic --samples 30 --batch 8 --steps 9")[0])) <
        1e-4);
  CHECK(std::ranges::distance(std::filesystem::directory_iterator(folder / "logs")) == 3 + 2);
}

TEST_CASE("a rank that is killed ends the job, and the checkpoint is whole") {
  if (!has_mpi()) return;
  const ScratchFolder folder;
  folder.write("rank",
               "[ $PMI_RANK$OMPI_COMM_WORLD_RANK = 1 ] && (until [ -e saved ]; do sleep 0.1; done; "
               "kill -9 $$) &\nexec \"$@\"");
  const std::string run =
      "fit mlp --data synthetic --checkpoint saved --resume --checkpoint-every 1 --steps ";
  const Outcome killed = bench(folder, run + "1000000000", two_ranks + std::string("sh rank "));
  CHECK(killed.status != 0);
  CHECK(killed.err.find("timeout:") == std::string::npos);
  const auto step =
      td::load_safetensors(folder / "saved").tensors.at("training/step").item<int64_t>();
  CHECK(losses(rows(folder, run + std::to_string(step + 2))[0]).size() == 2);
}

TEST_CASE("an error is told once, whether it strikes every rank or one") {
  if (!has_mpi()) return;
  const ScratchFolder folder;
  const Outcome all = bench(folder, "fit mlp --data missing", two_ranks);
  CHECK(all.status == 1);
  CHECK(all.err.find("bench: missing") != std::string::npos);
  CHECK(all.err.find("bench: ") == all.err.rfind("bench: "));

  folder.write(
      "rank",
      "[ $PMI_RANK$OMPI_COMM_WORLD_RANK = 1 ] && exec \"$@\" --weights missing\nexec \"$@\"");
  const Outcome one =
      bench(folder, "fit mlp --data synthetic", two_ranks + std::string("sh rank "));
  CHECK(one.status == 1);
  CHECK(one.err.find("bench: rank 1: missing") != std::string::npos);
}

TEST_CASE("a command that ranks cannot share says so") {
  if (!has_mpi()) return;
  const Outcome outcome = bench(ScratchFolder(), "list mlp", two_ranks);
  CHECK(outcome.status == 0);
  CHECK(outcome.err.find("each runs this command alone") != std::string::npos);
}

TEST_CASE("ranks find each other when the launcher tells only MPI how many there are") {
  if (!has_mpi()) return;
  const ScratchFolder folder;
  if (std::system(("'" MPIEXEC "' --version 2>&1 | grep -q HYDRA")) != 0) return;
  const std::string launcher = "timeout -k 5 100 '" MPIEXEC "' -pmi-port -n 2 ";
  CHECK(rows(folder, "fit mlp --data synthetic --steps 1", launcher).at(0).at("ranks") == 2);
}

TEST_CASE("ranks that a launcher leaves alone say so, and a batch script is no launcher") {
  if (!has_mpi()) return;
  const ScratchFolder folder;
  const std::string run = "fit mlp --data synthetic --steps 1";
  const std::string job = "SLURM_JOB_ID=7 SLURM_NTASKS=2 ";
  for (const std::string& launcher :
       {job + "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 ",
        std::string("WORLD_SIZE=2 RANK=0 ")}) {
    const Outcome outcome = bench(folder, run, launcher);
    CHECK(outcome.status == 1);
    CHECK(outcome.err.find("each is alone") != std::string::npos);
  }
  CHECK(rows(folder, run, job + "SLURM_PROCID=0 ").at(0).at("ranks") == 1);
}
