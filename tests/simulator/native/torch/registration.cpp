// Gives a CUDA kernel to each of torch's operations that has one for the CPU.
#include "call.h"

namespace sim {
namespace {

// For operations that read no element, and so do not care where the elements are.
void use_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// As on a real device, a foreach operation is one launch if its tensors are alike, and a loop over them if not.
void run_foreach(const c10::OperatorHandle& op, Stack* stack) {
  Stack arguments(stack->end() - op.schema().arguments().size(), stack->end());
  std::vector<Tensor> all = tensors_in(arguments), first_list = tensors_in({arguments[0]});
  auto same_device = [&](const Tensor& tensor) { return tensor.device() == all[0].device(); };
  auto same_dtype = [&](const Tensor& tensor) { return tensor.dtype() == all[0].dtype(); };
  if (std::ranges::all_of(all, same_device) && std::ranges::all_of(first_list, same_dtype)) {
    run_operation(op, stack);
  } else {
    use_cpu_kernel(op, stack);
  }
}

bool reads_no_element(const c10::FunctionSchema& schema) {
  static const std::set<std::string> names = {"aten::set_", "aten::is_set_to", "aten::_efficientzerotensor"};
  if (names.contains(schema.name())) return true;
  const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return alias && !alias->isWrite();
}

}  // namespace

void install_operations(torch::Library& library) {
  // These serve every device with one kernel, which for a cuda tensor would look for cuDNN or cuBLAS.
  const std::set<std::string> shared_kernels = {"aten::convolution", "aten::convolution_backward"};
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    std::string full_name = c10::toString(name);
    if (name.name.starts_with("aten::_foreach_")) {
      library.impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_foreach>());
    } else if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && !shared_kernels.contains(full_name)) {
      continue;
    } else if (reads_no_element(op->schema())) {
      library.impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunction<use_cpu_kernel>());
    } else {
      library.impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_operation>());
    }
  }
}

}  // namespace sim
