// Queues a torch operation, which later runs as its CPU kernel.
//
// The caller needs the shapes of the results at once, and so does a check of its arguments. So the kernel is first
// rehearsed on stand-ins: tensors of the same shapes with made-up contents.
#include <ATen/ops/empty_strided.h>

#include "call.h"

namespace sim {
namespace {

struct Rehearsal {
  std::vector<Tensor> stand_ins;
  Stack results;
};

std::vector<Tensor> stand_ins_for(const std::vector<Tensor>& tensors) {
  std::vector<Tensor> stand_ins;
  for (const Tensor& tensor : tensors) {
    Tensor stand_in = at::empty_strided(tensor.sizes(), tensor.strides(), at::TensorOptions(tensor.dtype()));
    stand_in._set_conj(tensor.is_conj());
    stand_in._set_neg(tensor.is_neg());
    stand_ins.push_back(stand_in);
  }
  return stand_ins;
}

std::optional<Rehearsal> rehearse_with(int number, const Call& call, const std::vector<Tensor>& tensors) {
  std::vector<Tensor> stand_ins = stand_ins_for(tensors);
  try {
    for (const Tensor& stand_in : stand_ins) {
      if (number) {
        stand_in.fill_(number);
      } else if (stand_in.numel()) {
        memset(stand_in.data_ptr(), 0, extent(stand_in));
      }
    }
    return Rehearsal{stand_ins, call.run_on_host(stand_ins)};
  } catch (const c10::Error&) {
    return std::nullopt;
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

// Runs what is queued on the operation's stream. If the arguments are wrong, this is where the caller hears of it.
Rehearsal rehearse_with_contents(const Call& call, const std::vector<Tensor>& tensors) {
  std::vector<Tensor> stand_ins = stand_ins_for(tensors), aliases = aliases_of(tensors);
  Stream& stream = current_stream(call.device());
  if (stream.capture) forbid_during_capture(call.name() + ", which failed or needs to see its arguments");
  enqueue(stream, call.name(), [=] {
    for (size_t index = 0; index < aliases.size(); index++) {
      const Tensor& alias = aliases[index];
      touch(alias, false, false);
      if (alias.numel()) memcpy(stand_ins[index].data_ptr(), alias.const_data_ptr(), extent(alias));
    }
  });
  finish(stream.clock);
  return {stand_ins, call.run_on_host(stand_ins)};
}

Rehearsal rehearse(const Call& call, const std::vector<Tensor>& tensors, bool waits) {
  if (waits) {
    synchronize(current_stream(call.device()).clock, call.name());
  } else {
    // Zeros are always valid as indices, and ones as divisors and probabilities.
    for (int number : {0, 1}) {
      if (auto rehearsal = rehearse_with(number, call, tensors)) return *rehearsal;
    }
  }
  return rehearse_with_contents(call, tensors);
}

bool is_indexing(const c10::OperatorHandle& op) {
  return op.schema().name() == "aten::index" || op.schema().name() == "aten::_index_put_impl_";
}

// Whether a real device would make the host wait, to learn a result or its size.
bool makes_host_wait(const c10::OperatorHandle& op, const Stack& arguments) {
  if (is_indexing(op)) {
    bool fills_with_number = op.schema().name() != "aten::index" && arguments[2].toTensor().is_cpu();
    std::vector<Tensor> indices = tensors_in({arguments[1]});
    auto is_mask = [](const Tensor& index) { return index.dtype() == c10::kBool || index.dtype() == c10::kByte; };
    return std::any_of(indices.begin(), indices.end(), is_mask) && !(fills_with_number && indices.size() == 1);
  }
  if (op.schema().name() == "aten::repeat_interleave") return arguments.back().isNone();
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

// These use only the elements that their indices name, so their whole tensors are no evidence of a race.
bool uses_every_element(const std::string& name) {
  for (const char* word : {"index", "gather", "scatter", "embedding", "take", "put_", "masked"}) {
    if (name.find(word) != std::string::npos) return false;
  }
  return true;
}

bool is_sqrt(const std::string& name) {
  return name.starts_with("aten::sqrt") || name.starts_with("aten::_foreach_sqrt");
}

// A GPU's square root is correctly rounded. The CPU's is not, but is close enough in float64 to round correctly.
Stack run_sqrt(const Call& call, const std::vector<Tensor>& aliases) {
  std::vector<Tensor> wide;
  for (const Tensor& alias : aliases) wide.push_back(alias.dtype() == c10::kFloat ? alias.to(c10::kDouble) : alias);
  Stack results = call.run_on_host(wide);
  for (size_t index = 0; index < aliases.size(); index++) {
    if (call.writes(index)) aliases[index].copy_(wide[index]);
  }
  return results;
}

// `outputs` has a tensor for each result of the call, which is undefined where the result is one of its arguments.
void enqueue_call(const Call& call, const std::vector<Tensor>& tensors, std::vector<Tensor> outputs) {
  std::vector<Tensor> aliases = aliases_of(tensors);
  for (Tensor& output : outputs) {
    if (output.defined()) output = alias_of(output);
  }
  auto repeats = std::make_shared<uint64_t>(0);
  enqueue(current_stream(call.device()), call.name(), [=] {
    PlainDispatch plain;
    bool whole = uses_every_element(call.name());
    for (size_t index = 0; index < aliases.size(); index++) touch(aliases[index], call.writes(index), whole);
    Stack returned = is_sqrt(call.name()) ? run_sqrt(call, aliases) : call.run_on_host(aliases, (*repeats)++);
    std::vector<Tensor> results = tensors_in(returned);
    for (size_t index = 0; index < outputs.size(); index++) {
      if (!outputs[index].defined()) continue;
      TORCH_CHECK(outputs[index].sizes() == results.at(index).sizes(), "the simulator expected another shape");
      touch(outputs[index], true);
      outputs[index].copy_(results[index]);
    }
  });
}

}  // namespace

void run_operation(const c10::OperatorHandle& op, Stack* stack) {
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  PlainDispatch plain;
  if (is_indexing(op) && arguments[0].toTensor().is_cuda()) {
    c10::Device device = arguments[0].toTensor().device();
    arguments[1] = map_tensors(arguments[1], [&](const Tensor& index) { return index.to(device); });
  }
  std::vector<Tensor> tensors;
  Call call(op, arguments, tensors);
  Rehearsal rehearsal = rehearse(call, tensors, makes_host_wait(op, arguments));

  std::map<const c10::TensorImpl*, Tensor> written;
  for (size_t index = 0; index < tensors.size(); index++) {
    if (!call.writes(index)) continue;
    const Tensor& stand_in = rehearsal.stand_ins[index];
    if (stand_in.sizes() != tensors[index].sizes()) reshape(tensors[index], stand_in.sizes(), stand_in.strides());
    written[stand_in.unsafeGetTensorImpl()] = tensors[index];
  }

  std::vector<Tensor> outputs;
  auto on_device = [&](const Tensor& result) {
    if (auto argument = written.find(result.unsafeGetTensorImpl()); argument != written.end()) {
      outputs.emplace_back();
      return argument->second;
    }
    auto options = result.options().device(c10::kCUDA, call.device());
    // A result that repeats its elements could not be copied into.
    if (!result.is_non_overlapping_and_dense()) return outputs.emplace_back(result.new_empty(result.sizes(), options));
    return outputs.emplace_back(at::empty_strided(result.sizes(), result.strides(), options));
  };
  for (const c10::IValue& result : rehearsal.results) stack->push_back(map_tensors(result, on_device));

  auto has_elements = [](const Tensor& tensor) { return tensor.defined() && tensor.numel(); };
  if (std::ranges::none_of(tensors, has_elements) && std::ranges::none_of(outputs, has_elements)) return;
  counters.operations++;
  enqueue_call(call, tensors, outputs);
}

}  // namespace sim
