// CUDA generators. Like real ones they are a seed and an offset, and leave the CPU's generator alone.
#include <ATen/ops/empty.h>
#include <c10/core/GeneratorImpl.h>

#include "bridge.h"

namespace sim {
namespace {

struct CudaGenerator : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state;

  explicit CudaGenerator(int device)
      : GeneratorImpl(c10::Device(c10::kCUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    memcpy(&state, bytes.data(), sizeof(State));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    Tensor bytes = at::empty({sizeof(State)}, at::TensorOptions(c10::kByte));
    memcpy(bytes.data_ptr(), &state, sizeof(State));
    return bytes.getIntrusivePtr();
  }
  CudaGenerator* clone_impl() const override {
    auto* clone = new CudaGenerator(device().index());
    clone->state = state;
    return clone;
  }
};

}  // namespace

at::Generator new_generator(int device) { return at::make_generator<CudaGenerator>(device); }

at::Generator& default_generator(int device) {
  static auto& generators = immortal<std::array<at::Generator, MAX_DEVICES>>();
  return generators[device];
}

uint64_t draw_seed(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  auto& state = generator.get<CudaGenerator>()->state;
  state.offset += 4;  // torch expects a multiple of four
  // The CPU's generator reads only 32 bits of its seed, so neighbouring seeds and offsets must be mixed into those.
  uint64_t mixed = (state.seed * 0x9E3779B97F4A7C15 + state.offset) * 0xD1342543DE82EF95;
  return mixed >> 32;
}

}  // namespace sim
