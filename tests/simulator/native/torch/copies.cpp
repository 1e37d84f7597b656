// Copies, and which of them make the host wait.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>

#include "bridge.h"

namespace sim {
namespace {

// One side of a copy, as the queue keeps it.
struct End {
  Tensor tensor;
  bool is_checked;  // pageable memory is in no table
};

End by_address(const Tensor& tensor) { return {alias_of(tensor), true}; }

void enqueue_copy(Stream& stream, const char* name, End target, End source, int64_t* bus = nullptr, int64_t bytes = 0) {
  enqueue(stream, name, [=] {
    PlainDispatch plain;
    if (source.is_checked) touch(source.tensor, false);
    if (target.is_checked) touch(target.tensor, true);
    target.tensor.copy_(source.tensor);
    if (bus) *bus += bytes;
  });
}

bool have_same_layout(const Tensor& a, const Tensor& b) {
  if (a.sizes() != b.sizes()) return false;
  if (a.is_contiguous() && b.is_contiguous()) return true;
  return a.strides() == b.strides() && a.is_non_overlapping_and_dense();
}

// Torch rearranges a host tensor through a temporary that is not pinned, whatever the tensor itself is.
bool travels_directly(const Tensor& host, const Tensor& device) {
  bool fits = have_same_layout(host, device) || (host.is_contiguous() && host.numel() == device.numel());
  return fits && is_pinned(host.const_data_ptr());
}

// Torch converts a dtype on the device if the copy is non-blocking, and on the host if not.
int64_t bytes_on_bus(const Tensor& host, const Tensor& device, bool non_blocking) {
  if (non_blocking && host.dtype() != device.dtype()) counters.operations++;
  return device.numel() * (non_blocking ? host : device).itemsize();
}

Tensor snapshot(const Tensor& host) {
  PlainDispatch plain;
  return alias_of(host).clone();
}

void upload(const Tensor& device, const Tensor& host, bool non_blocking) {
  Stream& stream = current_stream(device.get_device());
  bool direct = travels_directly(host, device);
  if (stream.capture && !(direct && non_blocking)) forbid_during_capture("a blocking or unpinned upload");
  counters.uploads++;
  // The driver stages pageable memory before it returns, so the program may overwrite that at once.
  End source = direct ? by_address(host) : End{snapshot(host), false};
  int64_t bytes = bytes_on_bus(host, device, non_blocking);
  enqueue_copy(stream, "an upload", by_address(device), source, &counters.bytes_to_device, bytes);
  if (direct) record_stream(host.storage().data(), stream);
  if (!non_blocking) synchronize(stream.clock, "a blocking upload");
}

void download(const Tensor& host, const Tensor& device, bool non_blocking) {
  Stream& stream = current_stream(device.get_device());
  bool direct = travels_directly(host, device);
  // The wait comes first, because if it throws, no work may be left in the queue to write to the host's memory.
  if (!non_blocking) {
    synchronize(stream.clock, "a blocking download");
  } else if (!direct) {
    // The driver blocks here too, but torch does not know, so its sync debug mode stays silent.
    forbid_during_capture("a download to memory that is not pinned");
    counters.waits++;
  }
  counters.downloads++;
  int64_t bytes = bytes_on_bus(host, device, non_blocking);
  enqueue_copy(stream, "a download", {alias_of(host), direct}, by_address(device), &counters.bytes_to_host, bytes);
  if (direct && non_blocking) {
    record_stream(host.storage().data(), stream);
  } else {
    finish(stream.clock);
  }
}

void copy_between_devices(const Tensor& target, const Tensor& source) {
  Stream& stream = current_stream(source.get_device());
  Stream& targets_stream = current_stream(target.get_device());
  counters.operations++;
  // Torch orders such a copy with the current streams of both devices.
  if (&stream != &targets_stream) wait_for_stream(stream, targets_stream);
  enqueue_copy(stream, "aten::copy_", by_address(target), by_address(source));
  if (&stream != &targets_stream) wait_for_stream(targets_stream, stream);
}

Tensor& copy(Tensor& self, const Tensor& source, bool non_blocking) {
  TORCH_CHECK(at::is_expandable_to(source.sizes(), self.sizes()), "The size of tensor a ", self.sizes(),
              " must match the size of tensor b ", source.sizes());
  if (!self.numel() || self.is_same(source)) return self;
  at::assert_no_internal_overlap(self);
  at::assert_no_partial_overlap(self, source);
  if (source.is_cpu()) {
    upload(self, source, non_blocking);
  } else if (self.is_cpu()) {
    download(self, source, non_blocking);
  } else {
    copy_between_devices(self, source);
  }
  return self;
}

c10::Scalar item(const Tensor& self) {
  Tensor host = at::empty(self.sizes(), self.options().device(c10::kCPU));
  download(host, self, false);
  return host.item();
}

}  // namespace

void install_copies(torch::Library& library) {
  library.impl("copy_", TORCH_FN(copy));
  library.impl("_local_scalar_dense", TORCH_FN(item));
}

}  // namespace sim
