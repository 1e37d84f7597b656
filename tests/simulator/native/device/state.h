// The device's settings and counters, and the one lock that guards the whole simulator.
#pragma once
#include <cstdint>
#include <mutex>

namespace sim {

constexpr int MAX_DEVICES = 8;

// library.py declares the same fields, in the same order.
struct Settings {
  int64_t devices, architecture, multiprocessors, total_memory, sync_debug_mode;
};
struct Counters {
  int64_t launches, operations, uploads, downloads, replays, collectives, pins;
  int64_t waits, event_waits, bytes_to_device, bytes_to_host;
};

inline Settings settings;
inline Counters counters;
inline thread_local int current_device = 0;

// Autograd runs a backward pass on threads of its own. No Python may run under this lock, because a thread that holds
// Python's lock takes this one whenever it frees a tensor.
struct Lock {
  static inline std::recursive_mutex mutex;
  std::lock_guard<std::recursive_mutex> held{mutex};
};

// Tensors are still freed while the process exits, so the simulator's tables must never be destroyed.
template <typename T>
T& immortal() {
  return *new T();
}

}  // namespace sim
