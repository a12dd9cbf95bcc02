// The timing loop of the C++ workers. It is worker.py's.
#pragma once

#include <chrono>
#include <iostream>

void print_samples(const auto& call, double seconds) {
  const auto now = [] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
  };
  const double deadline = now() + seconds;
  for (int sample = 0; sample < 2 || now() < deadline; ++sample) {
    const double start = now();
    int done = 0;
    for (int batch = 1; done == 0 || now() - start < 200e-6; batch = done += batch) {
      for (int i = 0; i < batch; ++i) call();
    }
    if (sample > 0) std::cout << (sample == 1 ? "[" : ",") << (now() - start) / done;
  }
  std::cout << "]" << std::endl;
}
