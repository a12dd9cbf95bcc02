// Streams a language model's continuation of a prompt, from a Hugging Face folder.
#include <tandem/models/language/language_model.h>

#include <iostream>

namespace td = tandem;

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: complete FOLDER PROMPT\n";
    return 2;
  }
  try {
    const td::LanguageModel model = td::load_language_model(argv[1], td::q8);
    td::TextStream stream(model, argv[2],
                          {.max_tokens = 100, .sampling = {.temperature = 0.7, .top_p = 0.9}});
    std::cout << argv[2];
    while (const std::optional<std::string> piece = stream.next())
      std::cout << *piece << std::flush;
    std::cout << '\n';
  } catch (const td::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
