// Compiling a graph's kernels at once, and keeping them on disk.
#include <sys/stat.h>

#include <fstream>
#include <random>
#include <thread>

#include "tandem/ops/cuda/compile/compiled_kernels.h"
#include "tandem/ops/cuda/compile/disk_cache.h"
#include "tandem/tests/cuda/stand_in/machine.h"
#include "tandem/tests/support/checks.h"

namespace {

namespace fs = std::filesystem;
using td::cuda_backend::DiskCache;
using Strings = std::vector<std::string>;

// Sets an environment variable, or with null removes it, for as long as this lasts.
class Setting {
 public:
  Setting(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    set(value);
  }
  ~Setting() { set(before_ ? before_->c_str() : nullptr); }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;

 private:
  void set(const char* value) const {
    value != nullptr ? setenv(name_, value, 1) : unsetenv(name_);
  }

  const char* name_;
  std::optional<std::string> before_;
};

std::vector<fs::path> files_in(const fs::path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

// The programs that are compiled for these kernels, as in a new process.
int64_t compilations_for(std::initializer_list<const char*> bodies) {
  const int64_t before = stand_in::counts().compilations;
  td::cuda_backend::CompiledKernels kernels(0, 90);
  std::vector<td::cuda_backend::CompiledKernels::Entry*> entries;
  kernels.build_together([&] {
    for (const char* body : bodies) entries.push_back(&kernels.request({"", "RandomParams", body}));
  });
  for (const auto* entry : entries) CHECK(entry->second.load() != nullptr);
  return stand_in::counts().compilations - before;
}

const td::Op broken_op = td::elementwise_op<1>("broken", [](auto a) { return a; }, nullptr, "a +");

}  // namespace

TEST_CASE("a graph's kernels are one program, with its loops', and each can be found on disk") {
  const ScratchFolder folder;
  const Setting place("TANDEM_CUDA_CACHE", (folder / "kernels").c_str());
  const auto traced = td::trace([](const Tensor& x) {
    const auto step = [](const Tensor& s) { return std::pair{td::floor(s * s) / s, Tensor()}; };
    return td::cumprod(td::scan(step, td::max(td::abs(x) - x, 1) + td::min(x * x, 1), 2).first, 0);
  });
  const Tensor x = td::tensor({-1.0, 2.0, 3.0, -1.0}, {2, 2});
  const int64_t before = stand_in::counts().compilations;
  CHECK(same(traced(x), {3, 9}));
  CHECK(stand_in::counts().compilations == before + 1);
  CHECK(files_in(folder / "kernels").size() >= 3);
}

TEST_CASE("a kernel that does not compile is an error before any Variable changes") {
  const Variable count(td::zeros({}));
  const auto step = td::trace([&](const Tensor& x) {
    count.assign(count + 1);
    return td::apply(broken_op, {td::cumsum(x + count, 0)});
  });
  for (int call = 0; call < 2; ++call) check_error([&] { step(td::ones({2})); }, {"not compile"});
  CHECK(same(count + 1, {1}));
}

TEST_CASE("a kernel is found on disk in whatever company it was compiled, and only privately") {
  const ScratchFolder folder;
  const Setting unset("TANDEM_CUDA_CACHE", nullptr);
  const Setting caches("XDG_CACHE_HOME", (folder / "new").c_str());
  CHECK(compilations_for({"1;", "2;", "1;"}) == 1);
  const int64_t loads = stand_in::counts().loads;
  CHECK(compilations_for({"2;", "1;"}) == 0);
  CHECK(stand_in::counts().loads == loads + 1);
  CHECK(compilations_for({"2;", "3;"}) == 1);
  CHECK(compilations_for({"3;", "1;"}) == 0);
  CHECK(files_in(folder / "new/tandem/cuda").size() == 3);
  for (const auto& made : fs::recursive_directory_iterator(folder / ""))
    CHECK((made.status().permissions() & ~fs::perms::owner_all) == fs::perms::none);
}

TEST_CASE("an entry that is damaged, foreign or stale is compiled again, and replaced") {
  const ScratchFolder folder;
  const Setting place("TANDEM_CUDA_CACHE", (folder / "kernels").c_str());
  compilations_for({"2;"});
  const fs::path other = folder / "other";
  fs::rename(files_in(folder / "kernels").at(0), other);
  compilations_for({"1;"});
  const fs::path entry = files_in(folder / "kernels").at(0);
  const std::string bytes = read_file(entry);
  const auto write = [&](const std::string& changed) { std::ofstream(entry) << changed; };
  const auto change_field = [&](size_t field) {
    Strings fields = td::cuda_backend::decode_entry(bytes);
    fields.at(field).insert(0, "?");
    write(td::cuda_backend::encode_entry(fields));
  };
  const auto replace = [&](const auto& make) {
    fs::remove(entry);
    make();
  };
  std::vector<std::function<void()>> harms{
      [&] { write(""); },
      [&] { write(bytes.substr(0, bytes.size() / 2)); },
      [&] { write(std::string(bytes).replace(100, 1, "\x01")); },
      [&] { write(read_file(other)); },
      [&] { fs::permissions(entry, fs::perms::others_write, fs::perm_options::add); },
      [&] { replace([&] { fs::create_symlink(folder.write("linked", bytes), entry); }); },
      [&] { replace([&] { mkfifo(entry.c_str(), S_IRWXU); }); }};
  // The compiler's version and options, the source, the code, and each part of the kernel.
  for (size_t field = 0; field < 6; ++field)
    harms.emplace_back([&, field] { change_field(field); });
  for (size_t harm = 0; harm < harms.size(); ++harm) {
    INFO(harm);
    harms[harm]();
    CHECK(compilations_for({"1;"}) == 1);
    CHECK(read_file(entry) == bytes);
    CHECK(compilations_for({"1;"}) == 0);
  }
}

TEST_CASE("the cache can be moved or turned off, and one that cannot be written is no error") {
  const ScratchFolder folder;
  const Setting home("HOME", "/home/someone");
  for (const char* caches : {static_cast<const char*>(nullptr), "", "relative"}) {
    const Setting unset("TANDEM_CUDA_CACHE", "");
    const Setting ignored("XDG_CACHE_HOME", caches);
    CHECK(DiskCache::of_user().folder() == "/home/someone/.cache/tandem/cuda");
    const Setting homeless("HOME", nullptr);
    CHECK(DiskCache::of_user().folder().empty());
  }
  const Setting caches("XDG_CACHE_HOME", (folder / "").c_str());
  for (const std::string& place : {std::string("0"), folder.write("file", "") + "/kernels"}) {
    const Setting given("TANDEM_CUDA_CACHE", place.c_str());
    for (int run = 0; run < 2; ++run) CHECK(compilations_for({"1;"}) == 1);
  }
  CHECK(files_in(folder / "").size() == 1);
}

TEST_CASE("the cache drops the entries that were used longest ago, and no file of anyone else's") {
  const ScratchFolder folder;
  const std::string foreign = folder.write("notes", std::string(9000, '.'));
  const DiskCache cache(folder / "", 3500);
  const Strings fields{std::string(1000, 'x')};
  const auto an_hour_passes = [&] {
    std::vector<std::pair<fs::path, fs::file_time_type>> times;
    for (const fs::path& file : files_in(folder / ""))
      times.emplace_back(file, fs::last_write_time(file));
    for (const auto& [file, time] : times) fs::last_write_time(file, time - std::chrono::hours(1));
  };
  for (const Strings& keys : {Strings{"a"}, Strings{"b", "B"}, Strings{"c"}}) {
    cache.write(keys, fields);
    an_hour_passes();
  }
  CHECK(cache.read("a") == fields);
  cache.write(Strings{"d"}, fields);
  cache.write(Strings{"large"}, Strings{std::string(4000, 'x')});
  for (const char* key : {"a", "c", "d"}) CHECK(cache.read(key) == fields);
  for (const char* key : {"b", "B", "large"}) CHECK(cache.read(key).empty());
  CHECK(fs::exists(foreign));
}

TEST_CASE("while entries are being rewritten, a reader sees only whole ones") {
  const ScratchFolder folder;
  const DiskCache cache(folder / "");
  const auto entry = [](char letter) { return Strings{std::string(100'000, letter)}; };
  cache.write(Strings{"key"}, entry('a'));
  {
    const auto keep_writing = [&](char letter) {
      for (int turn = 0; turn < 30; ++turn) cache.write(Strings{"key"}, entry(letter));
    };
    const std::jthread first(keep_writing, 'a');
    const std::jthread second(keep_writing, 'b');
    for (int turn = 0; turn < 60; ++turn) {
      const Strings found = cache.read("key");
      CHECK((found == entry('a') || found == entry('b')));
    }
  }
  CHECK(files_in(folder / "").size() == 1);
}

TEST_CASE("no damage to an entry's bytes is misread") {
  using td::cuda_backend::decode_entry;
  const Strings fields{"setup", "", std::string("a\0b", 3)};
  const std::string bytes = td::cuda_backend::encode_entry(fields);
  CHECK(decode_entry(bytes) == fields);
  for (size_t length = 0; length < bytes.size(); ++length)
    CHECK(decode_entry(bytes.substr(0, length)).empty());
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int trial = 0; trial < 2000; ++trial) {
    std::string damaged = bytes;
    damaged.replace(random() % bytes.size(), random() % 4, random() % 10,
                    static_cast<char>(random()));
    CHECK((damaged == bytes || decode_entry(damaged).empty()));
  }
}
