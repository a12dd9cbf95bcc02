// Workloads as hand-written loops, compiled for this CPU: what a compiler can hope to reach. It
// takes worker.py's arguments and speaks its protocol.
#include <map>

#include "../samples.h"
#include "programs.h"

int main(int /*argc*/, char** argv) {
  const std::map<std::string, void (*)(const Case&)> programs{{"chain", chain},
                                                              {"rollout", rollout},
                                                              {"rollout-unrolled", rollout},
                                                              {"nbody", nbody},
                                                              {"hmc", hmc},
                                                              {"pinn", pinn},
                                                              {"rk4", rk4},
                                                              {"heat", heat},
                                                              {"kalman", kalman},
                                                              {"pendulums", pendulums},
                                                              {"sinkhorn", sinkhorn}};
  const Case given(argv[5], std::stoi(argv[6]), std::stoll(argv[7]));
  const auto call = [&given, program = programs.at(argv[3])] { program(given); };
  call();
  std::cout << R"({"version": "-O3 -march=native", "max_rel_error": )" << given.error() << "}"
            << std::endl;
  for (double seconds = 0; std::cin >> seconds;) print_samples(call, seconds);
}
