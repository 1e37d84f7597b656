// Finds two pieces of work that use the same bytes, at least one of them to write, with nothing to order them.
// Running late only shows the races that one order of execution happens to lose. This shows the others too.
#pragma once
#include <cstddef>
#include <cstdint>

namespace sim {

// A footprint is the bytes that the running work reads and writes.
void start_footprint(bool other_streams_are_busy);
bool is_taking_footprint();
void add_to_footprint(uintptr_t address, size_t size, bool writes);
void check_footprint();

}  // namespace sim
