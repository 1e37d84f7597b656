// Allocators, and the operations that change where a tensor's memory is without computing anything.
#include <ATen/EmptyTensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "../device/races.h"
#include "bridge.h"

namespace sim {
namespace {

const c10::DispatchKeySet CUDA_KEYS(c10::DispatchKey::CUDA);

c10::DataPtr data_pointer(int place, size_t size, c10::Device device) {
  void* memory = size ? allocate(place, size) : nullptr;
  return {memory, memory, release, device};
}

void copy_on_device(void* target, const void* source, size_t size) {
  if (!size) return;
  enqueue(current_stream(current_device), "the copy of a storage", [=] {
    auto from = reinterpret_cast<uintptr_t>(source), to = reinterpret_cast<uintptr_t>(target);
    reach(from, size);
    reach(to, size);
    add_to_footprint(from, size, false);
    add_to_footprint(to, size, true);
    memcpy(target, source, size);
  });
}

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { return data_pointer(HOST, size, c10::kCPU); }
  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }
};

struct DeviceAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    return data_pointer(current_device, size, c10::Device(c10::kCUDA, current_device));
  }
  void copy_data(void* target, const void* source, size_t size) const override { copy_on_device(target, source, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { empty_cache(false); }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    record_stream(data.get(), from_torch(stream));
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const Usage& used = usage(device);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = {.current = used.allocated, .peak = used.peak};
    stats.reserved_bytes[0] = {.current = used.reserved, .peak = used.peak_reserved};
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex device) override {
    usage(device).peak = usage(device).allocated;
    usage(device).peak_reserved = usage(device).reserved;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return {settings.total_memory - usage(device).reserved, settings.total_memory};
  }
};

Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<c10::Device> device, std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, device_allocator(), CUDA_KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), CUDA_KEYS, c10::dtype_or_default(dtype));
}

void grow_storage_to_fit(const Tensor& tensor) {
  size_t needed = tensor.storage_offset() * tensor.itemsize() + extent(tensor);
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  if (tensor.numel() && needed > storage.nbytes()) resize_storage(storage, needed);
}

const Tensor& resize(const Tensor& self, c10::IntArrayRef sizes, std::optional<c10::MemoryFormat> format) {
  if (self.sizes() != sizes) self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage_to_fit(self);
  return self;
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes,
                    c10::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", storage.device(), "\"");
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(std::move(storage));
  impl.set_storage_offset(offset);
  impl.set_sizes_contiguous(sizes);
  if (!strides.empty()) impl.set_sizes_and_strides(sizes, strides);
  grow_storage_to_fit(self);
  return self;
}

Tensor& set_empty(Tensor& self) { return set_storage(self, self.new_empty({0}).storage(), 0, {0}, {}); }

void record_tensor_on_stream(Tensor& self, c10::Stream stream) {
  record_stream(self.storage().data(), from_torch(stream));
}

}  // namespace

c10::Allocator* device_allocator() {
  static auto& allocator = immortal<DeviceAllocator>();
  return &allocator;
}

c10::Allocator* pinned_allocator() {
  static auto& allocator = immortal<PinnedAllocator>();
  return &allocator;
}

void resize_storage(c10::StorageImpl& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr fresh = device_allocator()->allocate(size);
  copy_on_device(fresh.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

void reshape(const Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  grow_storage_to_fit(tensor);
}

void install_storages(torch::Library& library) {
  c10::SetAllocator(c10::kCUDA, device_allocator());
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("resize_", TORCH_FN(resize));
  library.impl("set_", TORCH_FN(set_empty));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  library.impl("record_stream", TORCH_FN(record_tensor_on_stream));
}

}  // namespace sim
