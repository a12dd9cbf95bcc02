// Rank 1 leaves `fit` by an exception, and its program ends well. The other must not wait for it.
#include <iostream>

#include "tandem/tandem.h"

namespace td = tandem;

int main() try {
  const td::nn::Linear model(2, 2);
  const td::TensorDataset data(td::ones({4, 2}),
                               td::full({4}, 5 * td::mpi_world().rank(), td::i64));
  td::fit(model, td::nn::SGD(model.parameters(), 0.1), td::cross_entropy, data,
          {.communicator = &td::mpi_world()});
} catch (const td::Error& error) {
  std::cout << std::string(error.what()) + "\n";
}
