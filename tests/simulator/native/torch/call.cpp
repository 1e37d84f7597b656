#include "call.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

namespace sim {
namespace {

// Marks the places among a call's arguments where its cuda tensors were.
const Tensor& placeholder() {
  static const Tensor& tensor = *new Tensor(at::empty({0}));
  return tensor;
}

// A number on the host is an argument of the launch, so its value at the time of the call is the one that counts.
Tensor copy_of_number(const Tensor& number) {
  Tensor copy = alias_of(number).clone();
  if (number.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

}  // namespace

c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(map_tensors(element, change));
  return list;
}

std::vector<Tensor> tensors_in(const Stack& values) {
  std::vector<Tensor> tensors;
  for (const c10::IValue& value : values) {
    map_tensors(value, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  }
  return tensors;
}

Call::Call(const c10::OperatorHandle& op, const Stack& arguments, std::vector<Tensor>& tensors) : op_(op) {
  for (size_t index = 0; index < arguments.size(); index++) {
    const c10::Argument& declared = op.schema().arguments()[index];
    bool is_written = declared.alias_info() && declared.alias_info()->isWrite();
    arguments_.push_back(map_tensors(arguments[index], [&](const Tensor& tensor) {
      if (tensor.is_cpu() && !tensor.dim() && !is_written) return copy_of_number(tensor);
      use_device(tensor.device());
      tensors.push_back(tensor);
      written_.push_back(is_written);
      return placeholder();
    }));
    if (arguments[index].isDevice()) {
      use_device(arguments[index].toDevice());
      arguments_.back() = c10::Device(c10::kCPU);
    }
    if (declared.name() == "generator") generator_argument_ = index;
  }
  TORCH_CHECK(device_ >= 0, "Expected a 'cpu' device type for generator but found 'cuda'");
  if (generator_argument_) {
    c10::IValue& generator = arguments_[*generator_argument_];
    seed_ = draw_seed(generator.isNone() ? default_generator(device_) : generator.toGenerator());
    generator = c10::IValue();
  }
}

void Call::use_device(c10::Device device) {
  const char* mixed = "Expected all tensors to be on the same device, but found ";
  TORCH_CHECK(device.is_cuda(), mixed, "cuda and ", device, " in ", name());
  int index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(device_ < 0 || device_ == index, mixed, "cuda:", device_, " and cuda:", index, " in ", name());
  device_ = index;
}

Stack Call::run_on_host(const std::vector<Tensor>& tensors, uint64_t repeat) const {
  auto next = tensors.begin();
  auto fill_in = [&](const Tensor& tensor) { return tensor.is_same(placeholder()) ? *next++ : tensor; };
  Stack stack;
  for (const c10::IValue& argument : arguments_) stack.push_back(map_tensors(argument, fill_in));
  if (generator_argument_) stack[*generator_argument_] = at::detail::createCPUGenerator(seed_ + repeat);
  op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack;
}

}  // namespace sim
