// Samples text from `bench fit gpt-tiny --data TEXT --checkpoint F`. One trace decodes every token.
#include <tandem/tandem.h>

#include <iostream>

namespace td = tandem;

int main(int argc, char** argv) {
  if (argc != 3 || *argv[2] == 0) {
    std::cerr << "usage: generate CHECKPOINT PROMPT\n";
    return 2;
  }
  try {
    const td::zoo::Gpt model;
    td::load_weights(model, argv[1]);
    const td::zoo::Gpt::Cache cache = model.make_cache(1);
    const auto next = td::trace([&](const td::Tensor& token, const td::Tensor& position) {
      const td::TopK likely = td::topk(model(token, cache, position), 5);
      return td::gather(td::squeeze(likely.indices, 0), td::categorical(likely.values), 1);
    });

    std::string text = argv[2];
    for (size_t i = 0; std::cmp_less(i, td::zoo::GptOptions().max_positions); ++i) {
      const td::Tensor token = td::tensor({static_cast<uint8_t>(text[i])}, {1, 1});
      const auto drawn = next(token, td::tensor(static_cast<int64_t>(i))).item<uint8_t>();
      if (i + 1 == text.size()) text += static_cast<char>(drawn);
    }
    std::cout << text << '\n';
  } catch (const td::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
