// Decides whether the running work may use an address.
#include <algorithm>
#include <cstring>
#include <sstream>
#include <stdexcept>

#include "blocks.h"

namespace sim {
namespace {

[[noreturn]] void illegal_access(uintptr_t address, const std::string& reason) {
  std::ostringstream message;
  message << "an illegal memory access at 0x" << std::hex << address << ": " << reason;
  throw std::runtime_error(message.str());
}

Lease* lease_for(Block& block, Ticket ticket) {
  auto has_ended = [&](const Lease& lease) { return lease.until <= ticket; };
  auto lease = std::partition_point(block.leases.begin(), block.leases.end(), has_ended);
  return lease != block.leases.end() && lease->from <= ticket ? &*lease : nullptr;
}

}  // namespace

bool is_pinned(const void* address) {
  Lock lock;
  Block* block = block_around(reinterpret_cast<uintptr_t>(address));
  return block && block->place == HOST;
}

bool is_known(const void* address) {
  Lock lock;
  return block_around(reinterpret_cast<uintptr_t>(address));
}

Region reach(uintptr_t address, size_t size) {
  const Work& work = running();
  Block* block = block_around(address);
  if (!block) illegal_access(address, "it is neither device memory nor pinned");
  Lease* lease = lease_for(*block, work.ticket);
  if (!lease) illegal_access(address, "the memory was freed before this work was issued");
  if (lease->deadline && !covers(*lease->deadline, *work.stream, work.ticket)) {
    illegal_access(address, "the memory was freed under this work, and could have been given to another tensor");
  }
  Region region{block->address, block->address + lease->size, block->place};
  if (!region.holds(address, size)) illegal_access(address, "it is past the end of its allocation");
  // The previous owner's work may be pending when a block is reused, so the poison waits for the new owner's first use.
  if (block->place != HOST && !lease->poisoned) {
    memset(reinterpret_cast<void*>(block->address), POISON, lease->size);
    lease->poisoned = true;
  }
  return region;
}

}  // namespace sim
