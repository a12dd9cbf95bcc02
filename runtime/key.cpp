#include "tandem/runtime/key.h"

#include "tandem/runtime/attrs.h"

namespace tandem {

Key::Key() : Key(0) {}

std::strong_ordering operator<=>(const Key& a, const Key& b) { return *a.words_ <=> *b.words_; }

void Key::append(Words& words, const Spec& spec) {
  append(words, spec.dtype());
  append(words, spec.device().word());
  append(words, spec.shape());
  append(words, spec.strides());
}

void Key::append(Words& words, const Key& key) { append(words, *key.words_); }

void Key::take(Words&& words) { words_ = std::make_shared<const Words>(std::move(words)); }

Key Attrs::key() const { return Key(words(), payload ? payload->key : Key()); }

}  // namespace tandem
