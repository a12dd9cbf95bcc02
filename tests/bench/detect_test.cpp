#include "tandem/models/data/image.h"
#include "tandem/tests/bench/program.h"

namespace {

// Each picture has a red or a green square on grey, but the last, which has nothing.
void write_squares(const ScratchFolder& folder) {
  std::filesystem::create_directory(folder / "squares");
  for (int64_t i = 0; i < 9; ++i) {
    const int64_t left = 8 + (12 * i);
    const int64_t top = 4 + (i * 7 % 30);
    const Tensor color =
        td::cast(td::tensor({i % 2 == 0 ? 255 : 0, i % 2 == 0 ? 0 : 255, 0}), td::u8);
    const Tensor square = td::pad(td::broadcast_to(color, {24, 24, 3}),
                                  {{top, 40 - top}, {left, 104 - left}, {0, 0}}, 128);
    const std::string name = "squares/" + std::to_string(i);
    td::save_image(folder / name + ".png", i < 8 ? square : td::full({64, 128, 3}, 128, td::u8));
    const std::string object = std::string("<object><name>") + (i % 2 == 0 ? "red" : "green") +
                               "</name><bndbox><xmin>" + std::to_string(left) + "</xmin><ymin>" +
                               std::to_string(top) + "</ymin><xmax>" + std::to_string(left + 24) +
                               "</xmax><ymax>" + std::to_string(top + 24) +
                               "</ymax></bndbox></object>";
    folder.write(name + ".xml", "<annotation>" + (i < 8 ? object : "") + "</annotation>");
  }
  std::filesystem::create_directory(folder / "data");
  for (const char* split : {"data/train", "data/test"})
    std::filesystem::copy(folder / "squares", folder / split);
}

}  // namespace

TEST_CASE("a detector learns, and its checkpoint and Darknet file find the objects") {
  const ScratchFolder folder;
  write_squares(folder);
  const json trained = rows(folder,
                            "fit yolov3-tiny --data data --image-size 32x64 --batch 9 --epochs 80 "
                            "--augment none --checkpoint c")
                           .at(0);
  CHECK(trained.at("map50") > 0.9);
  CHECK(trained.at("map50_split") == "test");
  CHECK(trained.at("per_class").at(1).at("label") == "red");

  const json found =
      rows(folder, "detect squares/2.png --weights c --mode eager,graph --output drawn.jpg");
  const json best = found.at(1).at("predictions").at(0);
  CHECK(best.at("label") == "red");
  CHECK(relative_error(best.at("box").get<Values>(), {32, 18, 56, 42}) < 0.08);
  CHECK(found.at(0).at("predictions").size() == found.at(1).at("predictions").size());
  CHECK(td::load_image(folder / "drawn.jpg").shape() == Shape{64, 128, 3});

  REQUIRE(bench(folder, "export yolov3-tiny --weights c --output w.weights").status == 0);
  const std::string anchors =
      td::read_description(folder / "c").value_or(td::ModelDescription()).settings.at("anchors");
  const std::string again =
      "detect squares/2.png --weights w.weights --image-size 32x64 --anchors " + anchors;
  CHECK(rows(folder, again).at(0).at("predictions").at(0).at("box") == best.at("box"));
  folder.write("three", "a\nb\nc\n");
  const Outcome mismatch = bench(folder, again + " --labels three");
  CHECK(mismatch.status == 1);
  CHECK(mismatch.err.find("w.weights has 2 classes") != std::string::npos);
  CHECK(bench(folder, "detect squares/2.png --weights c --output squares/2.png").status == 2);

  folder.write("reversed", "red\ngreen\n");
  const std::string briefly = "fit yolov3-tiny --data data --steps 0 ";
  rows(folder, briefly + "--image-size 32 --labels reversed --checkpoint r");
  CHECK(rows(folder, briefly + "--weights r").at(0).at("per_class").at(0).at("label") == "red");
  CHECK(bench(folder, briefly + "--resume r --anchors published").status == 1);
  CHECK(bench(folder, briefly + "--checkpoint r.weights").status == 2);
  CHECK(bench(folder, again + ",5").status == 1);

  const int64_t backbone_bytes = 20 + (4 * 6'298'480);
  folder.write("tiny.conv.13", read_file(folder / "w.weights").substr(0, backbone_bytes));
  for (const std::string start : {"tiny.conv.13", "w.weights"}) {
    rows(folder,
         "fit yolov3-tiny --data synthetic --classes 3 --samples 2 --image-size 32 --steps 2 "
         "--loss published "
         "--freeze backbone --checkpoint tuned --overwrite --weights " +
             start);
    const auto first = [&](const char* file) {
      return td::load_safetensors(folder / file).tensors.at("darknet.0.0.0.weight");
    };
    CHECK(relative_error(first("tuned"), first("c")) == 0);
  }
  CHECK(bench(folder, "detect squares/2.png --weights tiny.conv.13 --model yolov3-tiny").status ==
        1);
}

TEST_CASE("suite yolo times each mode, and four ways to train") {
  const json all =
      rows(ScratchFolder(),
           "suite yolo --model yolov3-tiny --image-size 32 --samples 4 --batch 2 --iters 1");
  REQUIRE(all.size() == 8);
  CHECK(all.at(3).at("mode") == "graph");
  CHECK(all.at(7).at("label") == "traced_tape");
  CHECK(all.at(4).at("step_losses") == all.at(6).at("step_losses"));
}
