// Runs one case of check_attention.py. Arguments: its inputs' file, a file for the results,
// threads. It prints the bytes that a call needs beyond its operands and results, and then for each
// line that it reads, the seconds of one call.
#include <tandem/tandem.h>

#include <chrono>
#include <iostream>

namespace td = tandem;

int main(int /*argc*/, char** argv) {
  td::set_num_threads(std::stoi(argv[3]));
  td::TensorFile given = td::load_safetensors(argv[1]);
  std::map<std::string, td::Tensor>& x = given.tensors;  // One that is not there is undefined.
  const td::AttentionOptions options{.mask = x["mask"], .is_causal = x.contains("is_causal")};
  const std::vector<td::Tensor> sources{x["query"], x["key"], x["value"]};
  const auto attend = [&](const std::vector<td::Tensor>& in) {
    return td::attention(in[0], in[1], in[2], options);
  };
  const auto call = [&]() -> std::vector<td::Tensor> {
    if (!x.contains("upstream")) return {attend(sources)};
    td::Tape tape;
    for (const td::Tensor& source : sources) tape.watch(source);
    const td::Tensor output = attend(sources);
    std::vector<td::Tensor> results =
        tape.vjp({output}, {x["upstream"]}, {sources[0], sources[1], sources[2]});
    results.insert(results.begin(), output);
    return results;
  };

  td::reset_peak_memory();
  td::TensorFile found;
  for (const td::Tensor& result : call())
    found.tensors[std::to_string(found.tensors.size())] = result;
  const td::MemoryStats memory = td::memory_stats();
  td::save_safetensors(argv[2], found);
  std::cout << memory.peak_bytes - memory.in_use_bytes << '\n' << std::flush;
  for (std::string line; std::getline(std::cin, line);) {
    const auto start = std::chrono::steady_clock::now();
    const int calls = std::stoi(line);
    for (int i = 0; i < calls; ++i) call();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    std::cout << taken.count() / calls << '\n' << std::flush;
  }
}
