// One call of a torch operation, and how to repeat it on the CPU with other tensors in the place of its own.
#pragma once
#include "bridge.h"

namespace sim {

using torch::jit::Stack;

// Replaces each tensor in `value` that is defined, looking into lists too.
c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change);
std::vector<Tensor> tensors_in(const Stack& values);

class Call {
 public:
  // Appends the arguments' cuda tensors to `tensors`. The call keeps no tensor of the caller alive.
  Call(const c10::OperatorHandle& op, const Stack& arguments, std::vector<Tensor>& tensors);

  // `tensors` are CPU tensors, one for each that the constructor appended. A repeat gets other random numbers.
  Stack run_on_host(const std::vector<Tensor>& tensors, uint64_t repeat = 0) const;

  const std::string& name() const { return op_.schema().name(); }
  int device() const { return device_; }
  bool writes(size_t tensor) const { return written_[tensor]; }

 private:
  void use_device(c10::Device device);

  c10::OperatorHandle op_;
  Stack arguments_;
  std::vector<bool> written_;
  int device_ = -1;
  std::optional<size_t> generator_argument_;
  uint64_t seed_ = 0;
};

}  // namespace sim
