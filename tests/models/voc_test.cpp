#include "tandem/models/data/voc.h"

#include "tandem/models/data/draw.h"
#include "tandem/models/data/image.h"
#include "tandem/tests/support/checks.h"

namespace {

std::string object(const std::string& name, const std::string& corners,
                   const std::string& more = "") {
  return "<object>" + more + "<name>" + name + "</name><bndbox>" + corners + "</bndbox></object>";
}

const std::string corners = "<xmin>10</xmin><ymin>5</ymin><xmax>30</xmax><ymax>15</ymax>";

struct Voc : ScratchFolder {
  Voc() {
    for (const char* name : {"Annotations", "JPEGImages", "ImageSets/Main"})
      std::filesystem::create_directories(*this / name);
    for (const char* name : {"a.jpg", "b.PNG", "c.jpg"})
      td::save_image(*this / "JPEGImages/" + name, td::full({20, 40, 3}, 200, td::u8));
    annotate("a", object("dog", corners) + object("cat", corners));
    annotate("b", "");
    annotate("c", object("dog", corners, "<difficult>1</difficult>"));
    write("ImageSets/Main/train.txt",
          "\xef\xbb\xbf"
          "a\r\n\r\nb.png \r\n");
    write("ImageSets/Main/test.txt", "c");
  }
  void annotate(const std::string& name, const std::string& objects) const {
    write("Annotations/" + name + ".xml", "<annotation>" + objects + "</annotation>");
  }
  td::VocFolder load(const std::vector<std::string>& names = {}) const {
    return td::load_voc_folder(*this / "", names);
  }
};

}  // namespace

TEST_CASE("a VOC folder gives its splits, classes and boxes") {
  const Voc folder;
  const td::VocFolder data = folder.load();
  CHECK(data.class_names == std::vector<std::string>{"cat", "dog"});
  CHECK(data.validation.empty());
  CHECK(data.test.at(0).objects.at(0).is_difficult);
  const td::DatasetPtr training = td::box_dataset(data.training, {32, 64});
  const td::Sample batch = training->batch(std::array<int64_t, 2>{0, 1}, 0);
  CHECK(batch.input.shape() == Shape{2, 3, 32, 64});
  CHECK(relative_error(batch.input, td::full(batch.input.shape(), 200.0 / 255)) < 1e-6);
  CHECK(same(batch.target, {0.25, 0.25, 0.75, 0.75, 1,  0.25, 0.25, 0.75, 0.75, 0,
                            0,    0,    0,    0,    -1, 0,    0,    0,    0,    -1}));
  CHECK(folder.load({"dog", "bird", "cat"}).training[0].objects[1].label == 2);
}

TEST_CASE("annotations as tools write them read as clean ones") {
  const Voc folder;
  const Values clean = values(td::box_rows(folder.load().training[0].objects, 2));
  const std::string part = "<part><name>head</name><bndbox>" + corners + "</bndbox></part>";
  folder.write(
      "Annotations/a.xml",
      "\xef\xbb\xbf<?xml version=\"1.0\"?>\r\n<!-- tool -->\r\n<annotation verified=\"yes\">"
      "<filename>C:\\old\\name.jpg</filename><size><width>0</width><height>0</height></size>" +
          object("\r\n dog ", "<ymax>15.0</ymax><xmax> 30 </xmax><ymin>5</ymin><xmin>1e1</xmin>",
                 part) +
          object("<![CDATA[cat]]>", "<xmin>30</xmin><ymin>15</ymin><xmax>10</xmax><ymax>5</ymax>") +
          object("cat", "<xmin>7</xmin><ymin>5</ymin><xmax>7</xmax><ymax>9</ymax>") +
          "</annotation>\r\n");
  std::string warning;
  const td::WarningHandler before =
      td::set_warning_handler([&](const std::string& text) { warning = text; });
  CHECK(values(td::box_rows(folder.load().training[0].objects, 2)) == clean);
  td::set_warning_handler(before);
  CHECK(warning.find("a.xml: a box of cat has no area") != std::string::npos);

  std::filesystem::copy(folder / "Annotations/a.xml", folder / "JPEGImages");
  CHECK(values(td::box_rows(td::load_voc_folder(folder / "JPEGImages").training.at(0).objects,
                            2)) == clean);
}

TEST_CASE("a fault in a VOC folder names its file") {
  const Voc folder;
  check_error([&] { folder.load({"dog"}); }, {"a.xml", "unknown class 'cat'"});
  folder.annotate("c", object("bird", corners));
  check_error([&] { folder.load(); }, {"c.xml", "unknown class 'bird'"});
  folder.annotate("c", object("dog", "<xmin>left</xmin>"));
  check_error([&] { folder.load(); }, {"c.xml", "must be a number"});
  folder.write("Annotations/c.xml", "<annotation><object>");
  check_error([&] { folder.load(); }, {"c.xml", "not a VOC annotation"});
  std::filesystem::remove(folder / "JPEGImages/a.jpg");
  folder.annotate("a", "<filename>c.jpg</filename>");
  check_error([&] { folder.load(); }, {"a.xml", "picture is missing"});
  folder.write("ImageSets/Main/test.txt", "gone");
  check_error([&] { folder.load(); }, {"test.txt", "gone.xml"});
  check_error([&] { td::load_voc_folder(folder / "ImageSets"); }, {"no annotations"});
}

TEST_CASE("a drawn box has an outline and a label, and a saved picture loads") {
  const Tensor blank = td::full({40, 60, 3}, 250, td::u8);
  const Tensor drawn = td::draw_boxes(blank, {{0.5, 0.5, 1, 1, 0, 0.9F}}, {"a"});
  const Tensor changed = td::any(drawn != blank, 2);
  const auto count = [&](int64_t top, int64_t bottom) {
    return td::sum(td::slice(changed, 0, top, bottom)).item<int>();
  };
  CHECK(count(0, 13) == 0);
  CHECK(count(13, 20) == 7 * 25);
  CHECK(count(20, 40) == (2 * 30) + (2 * 18));
  const ScratchFolder folder;
  td::save_image(folder / "a.png", drawn);
  CHECK(relative_error(td::load_image(folder / "a.png"), drawn) == 0);
  check_error([&] { td::save_image(folder / "a.gif", drawn); }, {"a.gif", ".png"});
}

TEST_CASE("annotations and pictures may lie in folders of their own") {
  const Voc folder;
  for (const char* name : {"Annotations/day", "JPEGImages/day"})
    std::filesystem::create_directory(folder / name);
  folder.annotate("day/a", object("cat", corners));
  td::save_image(folder / "JPEGImages/day/a.png", td::zeros({50, 50, 3}, td::u8));
  folder.write("ImageSets/Main/test.txt", "day/a");
  const td::AnnotatedImage picture = folder.load().test.at(0);
  CHECK(picture.size.width == 50);
  CHECK(picture.objects.size() == 1);
}

TEST_CASE("a list's lines may be paths from Windows or from another machine") {
  const Voc folder;
  for (const char* name : {"Annotations/sub", "JPEGImages/sub"})
    std::filesystem::create_directories(folder / name);
  std::filesystem::copy(folder / "JPEGImages/a.jpg", folder / "JPEGImages/sub");
  folder.annotate("sub/a", object("caf\xe9", corners));
  folder.write(
      "ImageSets/Main/train.txt",
      "JPEGImages\\a.jpg\r\n\"C:\\my data\\JPEGImages\\sub\\a.jpg\"\r\n.\\b\r\n/data/a.jpg");
  const td::VocFolder data = folder.load();
  REQUIRE(data.training.size() == 3);
  CHECK(data.training[1].path == folder / "JPEGImages/sub/a.jpg");
  CHECK(data.class_names == std::vector<std::string>{"caf\\xe9", "cat", "dog"});
}
