// Device memory and pinned memory, handed out by the rules of torch's two caching allocators.
#pragma once
#include <cstddef>

#include "streams.h"

namespace sim {

// Stands in the place of a device's index for pinned host memory.
constexpr int HOST = -1;
// A byte that makes a NaN in every floating-point type, and -1 in every signed integer.
constexpr int POISON = 0xFF;

// library.py declares the same fields, in the same order.
struct Usage {
  int64_t allocated, peak, reserved, peak_reserved;
};
Usage& usage(int place);

void* allocate(int place, size_t size);
void release(void* address);
// Once freed, the block that starts at `address` is held back until `stream` has finished what it was given by then.
void record_stream(const void* address, Stream& stream);
// Ends a graph's claim on the memory that was allocated during its capture.
void release_pool(int64_t pool);
void empty_cache(bool pinned);

bool register_host(void* address, size_t size);
bool unregister_host(void* address);
bool is_pinned(const void* address);
bool is_known(const void* address);

struct Region {
  uintptr_t begin = 0, end = 0;
  int place = HOST;

  bool holds(uintptr_t address, size_t size) const {
    return begin <= address && address < end && size <= end - address;
  }
};
// Returns the allocation around these bytes, or throws if the running work has no right to them.
Region reach(uintptr_t address, size_t size);

}  // namespace sim
