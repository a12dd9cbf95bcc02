#include "tandem/models/io/npy.h"

#include <charconv>

#include "tandem/models/io/internal/file.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem {
namespace {

using detail::InputFile;

constexpr std::string_view magic = "\x93NUMPY";
constexpr uint64_t max_npy_header_bytes = 65535;

// By DType; bf16 has none.
constexpr std::array<std::string_view, all_dtypes.size()> type_codes{"b1", "u1", "i1", "i4", "i8",
                                                                     "f2", "",   "f4", "f8"};

std::string_view trimmed(std::string_view text, const char* unwanted = " \t\r\n") {
  text.remove_prefix(std::min(text.find_first_not_of(unwanted), text.size()));
  return text.substr(0, text.find_last_not_of(unwanted) + 1);
}

// The text of one value in the header, which is a Python dict. Quotes and brackets are dropped.
std::string_view field(const InputFile& file, std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  const std::string_view rest =
      colon == std::string_view::npos ? "" : trimmed(header.substr(colon + 1));
  const size_t end = rest.find_first_of(rest.starts_with('(') ? ")" : ",}");
  if (end == std::string_view::npos)
    file.fail("its .npy header has no '{}'; save it again with numpy.save", key);
  return trimmed(rest.substr(0, end), " \t\r\n('\"");
}

std::vector<int64_t> parse_shape(const InputFile& file, std::string_view text) {
  std::vector<int64_t> shape;
  while (!text.empty()) {
    const std::string_view digits =
        trimmed(text.substr(0, text.find(',')), " L");  // Python 2 wrote 3L.
    const auto [end, error] =
        std::from_chars(digits.data(), digits.data() + digits.size(), shape.emplace_back());
    if (error != std::errc() || end != digits.data() + digits.size()) {
      file.fail("'{}' in its shape is not a size; save it again with numpy.save", digits);
    }
    text = trimmed(text.substr(std::min(text.find(','), text.size() - 1) + 1));
  }
  return shape;
}

std::string read_header(InputFile& file) {
  const std::string start =
      file.read_bytes(std::min<uint64_t>(magic.size(), file.remaining()), "the header");
  if (start.starts_with("PK"))
    file.fail("is a zip archive, such as an .npz; unpack it, or save one array with numpy.save");
  if (start != magic) file.fail("is not an .npy file; write one with numpy.save");
  const uint64_t version = file.read_little_endian(2, "the header") & 0xffU;
  if (version < 1 || version > 3)
    file.fail("has .npy version {}; versions 1 to 3 can be read", version);
  const uint64_t length = file.read_little_endian(version == 1 ? 2 : 4, "the header");
  if (length > max_npy_header_bytes)
    file.fail("its header has {} bytes; the limit is {}", length, max_npy_header_bytes);
  return file.read_bytes(length, "the header");
}

}  // namespace

Tensor load_npy(const std::filesystem::path& path) {
  InputFile file(path);
  const std::string header = read_header(file);
  const std::string_view descr = field(file, header, "descr");
  const auto* code = std::ranges::find(type_codes, trimmed(descr, "<>|="));
  if (code == type_codes.end() || code->empty()) {
    file.fail(
        "holds elements of type '{}'; convert it with astype to bool, uint8, int8, int32, "
        "int64, float16, float32 or float64",
        descr);
  }
  const std::string_view is_fortran = field(file, header, "fortran_order");
  if (is_fortran != "True" && is_fortran != "False")
    file.fail("its fortran_order is '{}', not True or False", is_fortran);

  Spec spec = file.checked_spec(static_cast<DType>(code - type_codes.begin()),
                                parse_shape(file, field(file, header, "shape")), "the array");
  if (is_fortran == "True") {
    Dims order = all_axes(spec.rank());
    std::ranges::reverse(order);
    spec = Spec::in_order(spec.dtype(), spec.shape(), order);
  }
  const Tensor array = file.read_tensor(spec, to_string(spec), descr.starts_with('>'));
  if (file.remaining() != 0)
    file.fail("has {} bytes after its array, {}; save one array to each file", file.remaining(),
              spec);
  return contiguous(array);
}

void save_npy(const std::filesystem::path& path, const Tensor& tensor) {
  const Tensor array = tensor.dtype() == bf16 ? cast(tensor, f32) : tensor;
  std::string sizes;
  for (const int64_t size : array.shape()) sizes += fmt::format("{}, ", size);
  std::string header = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}), }}",
                                   size_of(array.dtype()) == 1 ? '|' : '<',
                                   type_codes[static_cast<size_t>(array.dtype())], sizes);
  constexpr int64_t prefix_bytes = magic.size() + 4;
  header.resize(round_up(prefix_bytes + std::ssize(header) + 1, 64) - prefix_bytes, ' ');
  header.back() = '\n';

  detail::OutputFile file(path);
  file.write(magic);
  file.write_little_endian(1, 2);
  file.write_little_endian(header.size(), 2);
  file.write(header);
  file.write(array);
  file.commit();
}

}  // namespace tandem
