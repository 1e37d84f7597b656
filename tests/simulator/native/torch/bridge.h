// What the files that connect torch to the simulated device share.
#pragma once
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "../device/graphs.h"
#include "../device/memory.h"

namespace sim {

using at::Tensor;

// hooks.cpp
void install_hooks();
Stream& from_torch(const c10::Stream& stream);
// The host waits for `clock`. This is the kind of wait that `set_sync_debug_mode` reports.
void synchronize(const Clock& clock, const std::string& what);

// storages.cpp
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
void install_storages(torch::Library& library);
void resize_storage(c10::StorageImpl& storage, size_t size);
// Gives a tensor this shape, with a larger storage if it needs one.
void reshape(const Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides);

// aliases.cpp
// CPU tensors over the same bytes. They own nothing, so queued work keeps no memory alive, just as on a device.
std::vector<Tensor> aliases_of(const std::vector<Tensor>& tensors);
Tensor alias_of(const Tensor& tensor);
// How many bytes lie from the first element to the end of the last.
size_t extent(const Tensor& tensor);
// Checks that the running work may use the alias's memory, and adds it to the footprint that races are found by.
void touch(const Tensor& alias, bool writes, bool uses_every_element = true);

// Work runs inside whichever call happens to wait for it, and must not see that caller's modes, autocast or autograd.
struct PlainDispatch {
  PlainDispatch();
  c10::impl::ForceDispatchKeyGuard keys;
  c10::AutoGradMode gradients{false};
  at::DisableRecordFunctionGuard profiler;
};

// copies.cpp
void install_copies(torch::Library& library);

// random.cpp
at::Generator new_generator(int device);
at::Generator& default_generator(int device);
// Advances a CUDA generator, and returns a seed for the CPU kernel that stands in for one random operation.
uint64_t draw_seed(const at::Generator& generator);

// operations.cpp
void run_operation(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// registration.cpp
void install_operations(torch::Library& library);

}  // namespace sim
