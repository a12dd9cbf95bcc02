#include <zlib.h>

#include "tandem/models/data/idx.h"
#include "tandem/models/data/image_folder.h"
#include "tandem/tests/support/idx_writer.h"
#include "tandem/tests/support/png_writer.h"

namespace {

void write_gzip(const std::string& path, const std::string& bytes) {
  gzFile file = gzopen(path.c_str(), "wb");
  gzwrite(file, bytes.data(), bytes.size());
  gzclose(file);
}

void add_picture(const ScratchFolder& folder, const std::string& name, uint8_t grey) {
  std::filesystem::create_directories(std::filesystem::path(folder / name).parent_path());
  write_png(folder / name, 3, 2, PNG_FORMAT_GRAY, std::vector<uint8_t>(6, grey));
}

}  // namespace

TEST_CASE("IDX files load gzipped or not, whatever their names say") {
  const ScratchFolder folder;
  const std::string images = idx_bytes(td::reshape(td::arange(12) * 17, {3, 2, 2}));
  write_gzip(folder / "Train-Images.idx3-ubyte", images);
  folder.write("train-labels-idx1-ubyte.gz", idx_bytes(td::tensor({4, 0, 9})));
  folder.write("._train-images-idx3-ubyte", "left by an archiver");
  const td::DatasetSplit data = td::load_idx_folder(folder / "");
  CHECK_FALSE(data.held_out);
  const td::Sample sample = data.training->sample(2, td::Generator());
  CHECK(sample.input.shape() == Shape{1, 2, 2});
  CHECK(relative_error(values(sample.input * 15), {8, 9, 10, 11}) <= 1e-6);
  CHECK(same(sample.target, {9}));

  check_error([&] { td::load_idx_folder(folder / "", 9); },
              {"train-labels", "label 9", "position 2"});
  folder.write("t10k-images-idx3-ubyte", images);
  check_error([&] { td::load_idx_folder(folder / ""); }, {"t10k-images", "no file of labels"});
  folder.write("t10k-labels-idx1-ubyte", idx_bytes(td::tensor({4, 0})));
  check_error([&] { td::load_idx_folder(folder / ""); }, {"t10k-labels", "3 pictures"});
}

TEST_CASE("a damaged IDX file is refused by name") {
  const ScratchFolder folder;
  const std::string good = idx_bytes(td::randint(0, 256, {50, 9}));
  write_gzip(folder / "zipped", good);
  const std::string zipped = read_file(folder / "zipped");
  std::string flipped = zipped;
  flipped[flipped.size() - 6] ^= 1;
  for (const auto& [bytes, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "cut off"},
           {good.substr(0, 99), "cut off"},
           {good + "x", "bytes after"},
           {"<html>", "not an IDX"},
           {zipped.substr(0, zipped.size() - 3), "gzip"},
           {flipped, "gzip"},
           {good.substr(0, 4) + "\x7f" + good.substr(5), "limit"}}) {
    check_error([&, &bytes = bytes] { td::load_idx(folder.write("bad", bytes)); }, {"bad:", cause});
  }
}

TEST_CASE("class folders give sorted names, pass over stray files, and name a corrupt picture") {
  const ScratchFolder folder;
  add_picture(folder, "train/tram/b.PNG", 30);
  add_picture(folder, "train/bus/old/a.JPG", 10);
  add_picture(folder, "train/.thumbnails/a.png", 0);
  add_picture(folder, "train/__MACOSX/bus/a.png", 0);
  add_picture(folder, "Val/tram/c.png", 50);
  for (const char* stray :
       {"train/.DS_Store", "train/bus/._a.jpg", "train/bus/Thumbs.db", "README"})
    folder.write(stray, "x");
  const auto [data, names] = td::load_image_folders(folder / "");
  CHECK(names == std::vector<std::string>{"bus", "tram"});
  REQUIRE(data.training->size() == 2);
  CHECK(same(td::max(data.training->sample(0, td::Generator()).input), {10}));
  CHECK(same(data.held_out->sample(0, td::Generator()).target, {1}));

  folder.write("train/tram/cut.png", read_file(folder / "train/tram/b.PNG").substr(0, 40));
  const td::ImageFolder damaged(folder / "train");
  td::Loader loader(damaged);
  check_error([&] { loader.next(); }, {"cut.png", "damaged"});
  add_picture(folder, "Val/ship/d.png", 0);
  check_error([&] { td::load_image_folders(folder / ""); }, {"ship", "not one of the training"});
}

TEST_CASE("a class may be called train") {
  const ScratchFolder folder;
  add_picture(folder, "train/a.png", 0);
  add_picture(folder, "test/a.png", 0);
  CHECK(td::load_image_folders(folder / "").class_names ==
        std::vector<std::string>{"test", "train"});
}
