// Queued work knows a tensor only by its address, as a CPU tensor that the CPU's kernels can run on.
#include <ATen/EmptyTensor.h>

#include "../device/races.h"
#include "bridge.h"

namespace sim {
namespace {

// Adds a strided tensor run by run, since the gaps in it may belong to work on another stream.
void add_runs(const Tensor& alias, bool writes) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int64_t axis = 0; axis < alias.dim(); axis++) {
    if (alias.stride(axis) && alias.size(axis) > 1) axes.emplace_back(alias.stride(axis), alias.size(axis));
  }
  std::sort(axes.begin(), axes.end());
  int64_t run = 1;
  std::vector<int64_t> starts = {0};
  for (auto [stride, size] : axes) {
    if (stride == run) {
      run *= size;
      continue;
    }
    size_t count = starts.size();
    for (size_t next = 0; next < count * (size - 1); next++) starts.push_back(starts[next] + stride);
  }
  auto address = reinterpret_cast<uintptr_t>(alias.const_data_ptr());
  size_t itemsize = alias.itemsize();
  for (int64_t start : starts) add_to_footprint(address + start * itemsize, run * itemsize, writes);
}

}  // namespace

PlainDispatch::PlainDispatch()
    : keys(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
           c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}

size_t extent(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

std::vector<Tensor> aliases_of(const std::vector<Tensor>& tensors) {
  // Views of one storage stay views of one storage, for torch's checks of overlap.
  std::map<const void*, c10::Storage> storages;
  std::vector<Tensor> aliases;
  for (const Tensor& tensor : tensors) {
    void* memory = const_cast<void*>(tensor.storage().data());
    TORCH_CHECK(memory || !tensor.numel(), "CUDA error: an illegal memory access: the tensor's storage was freed");
    c10::Storage& storage = storages[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) storage = c10::Storage({}, tensor.storage().nbytes(), c10::DataPtr(memory, c10::kCPU));
    c10::DispatchKeySet keys(c10::DispatchKey::CPU);
    Tensor alias = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, tensor.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    aliases.push_back(alias);
  }
  return aliases;
}

Tensor alias_of(const Tensor& tensor) { return aliases_of({tensor})[0]; }

void touch(const Tensor& alias, bool writes, bool uses_every_element) {
  if (!alias.numel()) return;
  reach(reinterpret_cast<uintptr_t>(alias.const_data_ptr()), extent(alias));
  if (uses_every_element && is_taking_footprint()) add_runs(alias, writes);
}

}  // namespace sim
