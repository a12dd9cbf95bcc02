#include "tandem/tests/support/checks.h"

namespace {

template <class T>
std::string bytes_of(std::initializer_list<T> list) {
  return {reinterpret_cast<const char*>(list.begin()), list.size() * sizeof(T)};
}

std::string npy(const std::string& header, const std::string& data) {
  return std::string("\x93NUMPY\x01\x00", 8) + bytes_of({static_cast<uint16_t>(header.size())}) +
         header + data;
}

std::string safetensors(const std::string& header, const std::string& data) {
  return bytes_of({uint64_t{header.size()}}) + header + data;
}

Tensors samples() {
  Tensors tensors{td::ones({}), td::ones({0, 3}), td::broadcast_to(td::tensor({1.F, 2.F}), {3, 2}),
                  td::transpose(td::randn({2, 3}))};
  for (const td::DType dtype : td::all_dtypes)
    tensors.push_back(td::cast(td::tensor({0, 1, 7}), dtype));
  return tensors;
}

}  // namespace

TEST_CASE("npy and safetensors files keep every dtype, shape and layout") {
  const ScratchFolder folder;
  td::TensorFile contents{{}, {{"note", "a \"quoted\"\nline"}}};
  for (const Tensor& tensor : samples()) {
    td::save_npy(folder / "a.npy", tensor);
    CHECK(relative_error(td::load_npy(folder / "a.npy"), tensor) == 0);
    CHECK(td::load_npy(folder / "a.npy").dtype() ==
          (tensor.dtype() == td::bf16 ? td::f32 : tensor.dtype()));
    contents.tensors["t\"" + std::to_string(contents.tensors.size())] = tensor;
  }
  td::save_safetensors(folder / "a.safetensors", contents);
  const td::TensorFile loaded = td::load_safetensors(folder / "a.safetensors");
  CHECK(loaded.metadata == contents.metadata);
  for (const auto& [name, tensor] : contents.tensors) {
    CHECK(relative_error(loaded.tensors.at(name), tensor) == 0);
    CHECK(loaded.tensors.at(name).dtype() == tensor.dtype());
  }
}

TEST_CASE("files in Fortran order, big-endian, or with data at an odd offset load") {
  const ScratchFolder folder;
  const std::string fortran = npy("{'shape': (2, 3), \"fortran_order\": True, 'descr': '<f4'}\n",
                                  bytes_of({1.F, 2.F, 3.F, 4.F, 5.F, 6.F}));
  CHECK(same(td::load_npy(folder.write("f.npy", fortran)), {1, 3, 5, 2, 4, 6}));
  const std::string big =
      npy("{'descr': '>i4', 'fortran_order': False, 'shape': (), }\n", std::string("\0\0\1\2", 4));
  CHECK(same(td::load_npy(folder.write("b.npy", big)), {258}));
  const std::string odd = safetensors(
      R"({"a":{"dtype":"BOOL","shape":[],"data_offsets":[0,1]},"b":{"dtype":"F32","shape":[1],"data_offsets":[1,5]}})",
      "\x09" + bytes_of({2.5F}));
  const td::TensorFile loaded = td::load_safetensors(folder.write("odd", odd));
  CHECK(same(loaded.tensors.at("a") + loaded.tensors.at("b"), {3.5}));
}

TEST_CASE("a bad array file is refused with its name and the cause") {
  const ScratchFolder folder;
  const auto npy_of = [](const std::string& descr, const std::string& shape, size_t bytes) {
    return npy("{'descr': '" + descr + "', 'fortran_order': False, 'shape': (" + shape + ")}",
               std::string(bytes, 0));
  };
  for (const auto& bad : std::vector<std::pair<std::string, std::string>>{
           {"", "not an .npy"},
           {"PK\x03\x04....", ".npz"},
           {npy("{}", ""), "no 'descr'"},
           {npy_of("|O", "1,", 8), "'|O'"},
           {npy_of("<f4", "2,", 7), "cut off"},
           {npy_of("<f4", "2,", 9), "1 bytes after"},
           {npy_of("<f4", "-2,", 0), "negative"},
           {npy_of("<f4", "x,", 0), "'x'"},
           {npy_of("<f4", "99999999999, 999", 0), "cut off"}}) {
    check_error([&] { td::load_npy(folder.write("bad.npy", bad.first)); }, {"bad.npy", bad.second});
  }
  const auto entry = [](const std::string& dtype, const std::string& shape,
                        const std::string& offsets) {
    return safetensors(R"({"a":{"dtype":")" + dtype + R"(","shape":[)" + shape +
                           R"(],"data_offsets":[)" + offsets + "]}}",
                       "1234");
  };
  for (const auto& bad : std::vector<std::pair<std::string, std::string>>{
           {"", "not a safetensors"},
           {"<html>nothing</html>", "not a safetensors"},
           {"PK\x03\x04 model.pt", "save_file"},
           {"version https://git-lfs", "Git LFS"},
           {safetensors("{\"a\":", ""), "damaged"},
           {safetensors(std::string(99999, '['), ""), "nests"},
           {entry("I16", "2", "0,4"), "I16"},
           {entry("F32", "2", "0,4"), "do not span 8"},
           {entry("F32", "2", "0,8"), "cut off"},
           {entry("F32", "1.5", "0,4"), "not a list of sizes"},
           {entry("U8", "2", "2,4"), "starts at byte 2"},
           {entry("U8", "2", "0,2"), "no tensor"}}) {
    check_error([&] { td::load_safetensors(folder.write("bad.safetensors", bad.first)); },
                {"bad.safetensors", bad.second});
  }
  check_error([&] { td::load_npy(folder / "absent.npy"); }, {"absent.npy", "No such file"});
  check_error([&] { td::load_npy(folder / ""); }, {"directory"});
}

TEST_CASE("a failed save leaves the old file, and nothing beside it") {
  const ScratchFolder folder;
  const std::string path = folder.write("weights", "old");
  const td::nn::ShapesOnly scope;
  check_error([&] { td::save_weights(td::nn::Linear(2, 2), path); }, {"no values"});
  CHECK(read_file(path) == "old");
  CHECK(std::distance(std::filesystem::directory_iterator(folder / ""), {}) == 1);
  check_error([&] { td::save_npy(folder / "absent/a.npy", td::ones({})); },
              {"absent/a.npy", "cannot be written"});
}

TEST_CASE("weights load whole or not at all, with every misfit explained") {
  const ScratchFolder folder;
  const td::nn::Linear layer(2, 1);
  td::save_safetensors(folder / "good", {{{"weight", td::ones({1, 2}, td::f16)},
                                          {"bias", td::ones({1})},
                                          {"num_batches_tracked", td::tensor({1})}}});
  td::load_weights(layer, folder / "good");
  td::save_safetensors(folder / "bad", {{{"weight", td::zeros({1, 2})}, {"bais", td::zeros({1})}}});
  check_error([&] { td::load_weights(layer, folder / "bad"); },
              {"bad", "missing from the file: bias", "unknown to the model: bais"});
  check_error([&] { td::load_weights(td::nn::Linear(3, 1), folder / "good"); },
              {"weight (file f16[1,2], model f32[1,3])", "same sizes"});
  CHECK(same(layer(td::tensor({1.F, 2.F})), {4}));
}
