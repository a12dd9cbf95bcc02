#include "tandem/models/data/voc.h"

#include <pugixml.hpp>

#include <charconv>
#include <cmath>
#include <map>
#include <unordered_set>

#include "tandem/models/data/image.h"
#include "tandem/models/data/internal/folders.h"
#include "tandem/models/io/internal/file.h"
#include "tandem/models/io/internal/names.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;
using detail::InputFile;
using detail::lower_case;

constexpr int nesting = 4;
constexpr int64_t max_objects = 1000;
constexpr size_t max_classes = 10000;
constexpr uint64_t max_annotation_bytes = uint64_t{16} << 20U;

// What lies in a folder, down to `depth` levels, by its path from there in lower case.
class Listing {
 public:
  explicit Listing(const fs::path& folder, int depth = 1) : folder(folder) {
    add(folder, "", depth);
  }

  // Empty if there is none.
  fs::path first_of(const std::vector<std::string>& names) const {
    for (const std::string& name : names) {
      if (const auto found = entries.find(lower_case(name)); found != entries.end())
        return found->second;
    }
    return {};
  }

  std::vector<fs::path> annotations() const {
    std::vector<fs::path> paths;
    for (const auto& [name, path] : entries) {
      if (name.ends_with(".xml")) paths.push_back(path);
    }
    return paths;
  }

  fs::path folder;
  std::map<std::string, fs::path> entries;

 private:
  void add(const fs::path& inner, const std::string& prefix, int depth) {
    for (const fs::path& path : detail::visible_entries(inner)) {
      const std::string name = prefix + lower_case(path.filename());
      entries.emplace(name, path);
      if (depth > 1 && detail::is_folder(path)) add(path, name + "/", depth - 1);
    }
  }
};

struct Split {
  std::vector<fs::path> annotations;
  fs::path root;  // An annotation's path from here is its picture's among the pictures.
  std::optional<Listing> pictures;
};

// Tools often leave a stale name in the file. So the annotation's own comes first, and the stated
// one does not count if that picture has an annotation too.
fs::path picture_for(const fs::path& annotation, std::string stated, const Listing& pictures,
                     const fs::path& root) {
  stated.erase(0, stated.find_last_of("/\\") + 1);
  if (std::error_code ignored;
      fs::exists((annotation.parent_path() / stated).replace_extension(".xml"), ignored))
    stated.clear();
  const std::string stem = annotation.lexically_relative(root).replace_extension();
  fs::path found =
      pictures.first_of({stem + ".jpg", stem + ".jpeg", stem + ".png", stated, stated + ".jpg"});
  if (found.empty()) {
    fail("{}: its picture is missing: {} has no {}", annotation.string(), pictures.folder.string(),
         stated.empty() ? stem + ".jpg" : stated);
  }
  return found;
}

float coordinate(const InputFile& file, const pugi::xml_node& box, const char* name) {
  const std::string_view text = box.child_value(name);
  float value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || !std::isfinite(value))
    file.fail("an object's {} is '{}', but must be a number", name, text);
  return value;
}

// Until all the names are known, labels count them in the order that they are met.
class Reader {
 public:
  explicit Reader(std::vector<std::string> names)
      : names(std::move(names)), is_closed(!this->names.empty()) {
    for (std::string& name : this->names) name = detail::as_utf8(name);
  }

  AnnotatedImages read(const Split& split) {
    AnnotatedImages all;
    if (!split.pictures) return all;
    for (const fs::path& annotation : split.annotations)
      all.push_back(read(annotation, *split.pictures, split.root));
    return all;
  }

  void close(AnnotatedImages& training) {
    if (std::exchange(is_closed, true)) return;
    const std::vector<std::string> as_met = names;
    std::ranges::sort(names);
    for (AnnotatedImage& picture : training) {
      for (Box& box : picture.objects)
        box.label = std::ranges::find(names, as_met[box.label]) - names.begin();
    }
  }

  std::vector<std::string> names;
  bool is_closed;

 private:
  // Warns once of each that is not UTF-8.
  std::string name_of(const pugi::xml_node& object, const fs::path& annotation) {
    const auto [known, is_new] = spellings_.try_emplace(object.child_value("name"));
    if (is_new) known->second = detail::class_name(known->first, annotation.string());
    return known->second;
  }

  int64_t label_of(const InputFile& file, const std::string& name) {
    if (name.empty()) file.fail("an object has no name");
    auto found = std::ranges::find(names, name);
    if (found == names.end()) found = std::ranges::find(names, lower_case(name), lower_case);
    if (found != names.end()) return found - names.begin();
    if (is_closed) {
      file.fail(
          "has the unknown class '{}'; the classes are those of the labels, or else of the "
          "training pictures",
          name);
    }
    if (names.size() == max_classes)
      file.fail("has the class '{}', after {} others, which is the limit", name, max_classes);
    names.push_back(name);
    return std::ssize(names) - 1;
  }

  AnnotatedImage read(const fs::path& path, const Listing& pictures, const fs::path& folder) {
    InputFile file(path);
    if (file.remaining() > max_annotation_bytes)
      file.fail("has {} bytes; an annotation may have {}", file.remaining(), max_annotation_bytes);
    const std::string bytes = file.read_bytes(file.remaining(), "the annotation");
    pugi::xml_document document;
    const auto parsed = document.load_buffer(bytes.data(), bytes.size(),
                                             pugi::parse_default | pugi::parse_trim_pcdata);
    const pugi::xml_node root = document.child("annotation");
    if (!parsed || !root)
      file.fail("is not a VOC annotation ({})",
                parsed ? "it has no <annotation>" : parsed.description());

    const auto objects = root.children("object");
    if (const auto count = std::distance(objects.begin(), objects.end()); count > max_objects)
      file.fail("has {} objects; a picture may have {}", count, max_objects);

    AnnotatedImage picture{
        picture_for(path, root.child_value("filename"), pictures, folder), {}, {}};
    const Tensor image = load_image(picture.path);  // The stated size is often wrong, or 0.
    picture.size = {image.size(0), image.size(1)};
    const auto stated = [&](const char* side) {
      return root.child("size").child(side).text().as_llong();
    };
    if (stated("width") != 0 &&
        (stated("width") != image.size(1) || stated("height") != image.size(0))) {
      warn(fmt::format(
          "{}: states a size of {}x{}, but its boxes are read in the upright picture's {}x{}",
          path.string(), stated("width"), stated("height"), image.size(1), image.size(0)));
    }
    for (const pugi::xml_node& object : objects) {
      const auto span = [&](const char* low, const char* high, int64_t pixels) {
        const auto fraction = [&](const char* name) {
          return std::clamp(
              coordinate(file, object.child("bndbox"), name) / static_cast<float>(pixels), 0.F,
              1.F);
        };
        return std::minmax({fraction(low), fraction(high)});
      };
      const auto [x1, x2] = span("xmin", "xmax", picture.size.width);
      const auto [y1, y2] = span("ymin", "ymax", picture.size.height);
      const std::string name = name_of(object, path);
      const float longest = std::max((x2 - x1) * static_cast<float>(image.size(1)),
                                     (y2 - y1) * static_cast<float>(image.size(0)));
      if (x1 == x2 || y1 == y2 || longest < 0.99F) {
        warn(fmt::format("{}: a box of {} has no area in the picture, and is skipped",
                         path.string(), name));
        continue;
      }
      picture.objects.push_back(
          {x1, y1, x2, y2, label_of(file, name), 1, object.child("difficult").text().as_bool()});
    }
    return picture;
  }

  std::map<std::string, std::string> spellings_;
};

// A line names a picture, with or without its extension and its folders, which may be those of
// another machine. So the longest end of its path that has an annotation counts.
fs::path annotation_for(std::string line, const Listing& annotations) {
  std::vector<std::string> names{line + ".xml"};
  if (line.size() > 2 && line.starts_with('"') && line.ends_with('"'))
    line = line.substr(1, line.size() - 2);
  std::ranges::replace(line, '\\', '/');
  fs::path end;
  const fs::path whole = fs::path(line).lexically_normal();
  int depth = 0;
  for (auto part = whole.end(); part != whole.begin() && depth < nesting; ++depth) {
    --part;
    end = end.empty() ? *part : *part / end;
    names.insert(names.begin() + 1,
                 {end.string() + ".xml", fs::path(end).replace_extension(".xml").string()});
  }
  return annotations.first_of(names);
}

// A picture that repeats counts once.
std::vector<fs::path> listed_annotations(const fs::path& list, const Listing& annotations) {
  std::vector<fs::path> paths;
  std::unordered_set<std::string> seen;
  for (const std::string& line :
       list.empty() ? std::vector<std::string>() : detail::read_lines(list)) {
    const fs::path path = annotation_for(line, annotations);
    if (path.empty())
      fail("{}: lists {}, but {} has no {}.xml", list.string(), line, annotations.folder.string(),
           line);
    if (seen.insert(path).second) paths.push_back(path);
  }
  return paths;
}

// For training, validation and testing.
std::array<Split, 3> find_splits(const Listing& root) {
  std::array<Split, 3> splits;
  const std::array<std::vector<std::string>, 3> names{
      {{"train"}, {"val", "valid", "validation"}, {"test"}}};
  const fs::path annotations = root.first_of({"Annotations"});
  if (annotations.empty()) {
    for (size_t i = 0; i < splits.size(); ++i) {
      const fs::path own = root.first_of(names[i]);
      if (i != 0 && own.empty()) continue;
      const Listing files = own.empty() ? root : Listing(own, nesting);
      splits[i] = {files.annotations(), files.folder, files};
    }
    return splits;
  }
  const fs::path pictures = root.first_of({"JPEGImages", "images"});
  if (pictures.empty())
    fail("{}: has no folder JPEGImages beside its annotations", root.folder.string());
  const Listing all(annotations, nesting);
  const fs::path sets = root.first_of({"ImageSets"});
  const fs::path main = sets.empty() ? sets : Listing(sets).first_of({"Main"});
  const Listing lists(main.empty() ? sets.empty() ? annotations : sets : main);
  for (size_t i = 0; i < splits.size(); ++i) {
    std::vector<std::string> files;
    for (const std::string& name : names[i]) files.push_back(name + ".txt");
    splits[i] = {listed_annotations(lists.first_of(files), all), annotations,
                 Listing(pictures, nesting)};
  }
  const fs::path own = lists.first_of({"train.txt"});
  const fs::path list = own.empty() ? lists.first_of({"trainval.txt"}) : own;
  if (own.empty())
    splits[0].annotations = list.empty() ? all.annotations() : listed_annotations(list, all);
  if (!list.empty() && splits[0].annotations.empty())
    fail("{}: lists no pictures to train on", list.string());
  if (!own.empty()) return splits;
  std::unordered_set<std::string> held_out(splits[1].annotations.begin(),
                                           splits[1].annotations.end());
  held_out.insert(splits[2].annotations.begin(), splits[2].annotations.end());
  std::erase_if(splits[0].annotations,
                [&](const fs::path& path) { return held_out.contains(path); });
  return splits;
}

}  // namespace

VocFolder load_voc_folder(const fs::path& folder, std::vector<std::string> class_names) {
  const std::array<Split, 3> splits = find_splits(Listing(folder));
  if (splits[0].annotations.empty()) {
    fail(
        "{}: has no annotations to train on; give the folder that holds Annotations and "
        "JPEGImages, or XML files beside their pictures",
        folder.string());
  }
  Reader reader(std::move(class_names));
  VocFolder data{reader.read(splits[0]), {}, {}, {}};
  reader.close(data.training);
  if (reader.names.empty())
    fail("{}: its training pictures have no objects, so there are no classes", folder.string());
  data.validation = reader.read(splits[1]);
  data.test = reader.read(splits[2]);
  data.class_names = std::move(reader.names);
  return data;
}

}  // namespace tandem
