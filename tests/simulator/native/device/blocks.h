// The table of memory that the allocator writes, and that each access is checked against.
#pragma once
#include <limits>
#include <optional>
#include <set>

#include "memory.h"

namespace sim {

constexpr Ticket NEVER = std::numeric_limits<Ticket>::max();

// One tensor's use of a block. Work runs late, so a block may have had several owners by the time it is reached.
struct Lease {
  Ticket from, until;  // the work that was issued while the tensor lived
  size_t size;
  bool poisoned = false;
  // Set when the allocator becomes free to give the block away: only the work before this point may still use it.
  std::optional<Clock> deadline;
};

struct Block {
  uintptr_t address;
  size_t capacity;
  int place;
  Stream* home = nullptr;  // the only stream that can get this device block again
  std::deque<Lease> leases;
  std::set<Stream*> recorded;  // by `record_stream`
  Clock held_until;
  bool has_tensor = false;
  bool registered = false;  // the memory is the program's own
  bool captured = false;    // allocated during a capture
  int64_t pool = 0;         // the graph's pool, for as long as that lives
};

inline auto& blocks = immortal<std::map<uintptr_t, Block>>();

inline Block* block_around(uintptr_t address) {
  auto next = blocks.upper_bound(address);
  if (next == blocks.begin()) return nullptr;
  Block& block = std::prev(next)->second;
  return address < block.address + block.capacity ? &block : nullptr;
}

}  // namespace sim
