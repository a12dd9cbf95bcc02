#include "tandem/runtime/internal/dlpack.h"

#include "tandem/tests/support/checks.h"

namespace {

// Another library's array, which counts how often it is given back.
struct Foreign {
  std::array<float, 7> memory{9, 1, 2, 3, 4, 5, 6};
  std::array<int64_t, 2> shape{3, 2}, strides{1, 3};
  int deletions = 0;
  DLManagedTensor managed{
      {memory.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), strides.data(), 4},
      this,
      [](DLManagedTensor* self) { ++static_cast<Foreign*>(self->manager_ctx)->deletions; }};
};

}  // namespace

TEST_CASE("from_dlpack shares strided memory, and gives it back after its last view") {
  Foreign foreign;
  Tensor row = td::slice(td::from_dlpack(&foreign.managed), 0, 1, 2);
  CHECK(row.data() == &foreign.memory[2]);
  CHECK(same(row, {2, 5}));
  CHECK(foreign.deletions == 0);
  row = {};
  CHECK(foreign.deletions == 1);

  foreign.managed.dl_tensor.strides = nullptr;
  CHECK(same(td::from_dlpack(&foreign.managed), {1, 2, 3, 4, 5, 6}));
}

TEST_CASE("from_dlpack refuses what a tensor cannot be, and still gives it back") {
  const auto refuses = [](const char* reason, const std::function<void(DLTensor&)>& spoil) {
    Foreign foreign;
    spoil(foreign.managed.dl_tensor);
    check_error([&] { td::from_dlpack(&foreign.managed); }, {reason});
    CHECK(foreign.deletions == 1);
  };
  refuses("strides", [](DLTensor& given) { given.strides[0] = -1; });
  refuses("9 axes", [](DLTensor& given) { given.ndim = 9; });
  refuses("16 bits", [](DLTensor& given) { given.dtype = {kDLInt, 16, 1}; });
  refuses("device of type 4", [](DLTensor& given) { given.device.device_type = kDLOpenCL; });
  refuses("aligned", [](DLTensor& given) { given.byte_offset = 1; });
}

TEST_CASE("to_dlpack waits for a value, and keeps it as it was") {
  for (const td::DType dtype : td::all_dtypes) {
    const td::AsyncScope queued;
    const Variable variable(td::cast(td::tensor({1, 0, 1, 1, 0, 0}, {2, 3}), dtype));
    DLManagedTensor* managed = td::to_dlpack(td::transpose(variable));
    variable.assign_slice(0, 0, td::zeros({1, 3}, dtype));
    const DLTensor& seen = managed->dl_tensor;
    CHECK(Shape{seen.shape[0], seen.shape[1], seen.strides[0], seen.strides[1]} ==
          Shape{3, 2, 1, 3});
    CHECK(seen.dtype.bits == 8 * size_of(dtype));
    const Tensor back = td::from_dlpack(managed);
    CHECK(back.dtype() == dtype);
    CHECK(same(back, {1, 1, 0, 0, 1, 0}));
  }
}

TEST_CASE("the versioned struct is read-only, and one of an unknown major version is given back") {
  const Tensor x = td::tensor({1.F, 2.F});
  DLManagedTensorVersioned* own = td::to_dlpack_versioned(x);
  CHECK(own->version.major == 1);
  CHECK(own->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
  CHECK(td::from_dlpack(own).data() == x.data());

  Foreign foreign;
  DLManagedTensorVersioned versioned{
      {1, 99},
      &foreign,
      [](DLManagedTensorVersioned* self) { ++static_cast<Foreign*>(self->manager_ctx)->deletions; },
      DLPACK_FLAG_BITMASK_READ_ONLY,
      foreign.managed.dl_tensor};
  {
    const Variable variable(td::from_dlpack(&versioned));
    CHECK(same(variable, {1, 4, 2, 5, 3, 6}));
    variable.assign_slice(0, 0, td::zeros({1, 2}));
    CHECK(foreign.memory[1] == 1);
  }
  CHECK(foreign.deletions == 1);
  versioned.version.major = 2;
  check_error([&] { td::from_dlpack(&versioned); }, {"version 2.99"});
  CHECK(foreign.deletions == 2);
}
