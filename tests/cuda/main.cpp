// Runs the tests that it is linked with, with GPU 0 as the default device. It ends with status 77,
// a skip, where there is none.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <iostream>

#include "tandem/runtime/device.h"
#include "tandem/runtime/error.h"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  tandem::Device gpu;
  try {
    gpu = tandem::cuda();
  } catch (const tandem::Error& error) {
    std::cout << "skipped: " << error.what() << '\n';
    return 77;
  }
  const tandem::DeviceScope scope(gpu);
  doctest::Context context(argc, argv);
  context.setOption("no-skip", true);
  return context.run();
}
