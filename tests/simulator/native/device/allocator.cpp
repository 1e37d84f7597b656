#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "blocks.h"
#include "graphs.h"

namespace sim {
namespace {

constexpr size_t DEVICE_GRAIN = 512;
constexpr size_t PAGE = 4096;

struct Cache {
  std::vector<Block*> freed;  // since the last allocation, or still held back
  std::map<size_t, std::vector<Block*>> ready;
};
// One for each stream, and one under null for pinned memory.
auto& caches = immortal<std::map<Stream*, Cache>>();

// Any allocation on a stream might be given any block that was freed there, so each one sets all their deadlines.
// Setting them at the moment of freeing would fail programs, FSDP among them, that wait just before they allocate.
void reclaim(Stream* home) {
  Cache& cache = caches[home];
  std::erase_if(cache.freed, [&](Block* block) {
    if (!is_done(block->held_until)) return false;
    if (home) block->leases.back().deadline = home->clock;
    cache.ready[block->capacity].push_back(block);
    return true;
  });
}

Block& new_block(int place, size_t capacity, Stream* home) {
  void* memory = nullptr;
  if (posix_memalign(&memory, place == HOST ? PAGE : DEVICE_GRAIN, capacity)) {
    throw std::runtime_error("CUDA out of memory");
  }
  Usage& used = usage(place);
  used.reserved += capacity;
  used.peak_reserved = std::max(used.peak_reserved, used.reserved);
  auto address = reinterpret_cast<uintptr_t>(memory);
  return blocks[address] = {address, capacity, place, home};
}

Block& cached_or_new_block(int place, size_t capacity, Stream* home) {
  reclaim(home);
  auto& ready = caches[home].ready[capacity];
  if (ready.empty()) return new_block(place, capacity, home);
  Block& block = *ready.back();
  ready.pop_back();
  Ticket oldest = oldest_pending_ticket();
  while (!block.leases.empty() && block.leases.front().until <= oldest) block.leases.pop_front();
  return block;
}

void start_lease(Block& block, size_t size) {
  block.leases.push_back({next_ticket(), NEVER, size});
  block.has_tensor = true;
  Usage& used = usage(block.place);
  used.allocated += block.capacity;
  used.peak = std::max(used.peak, used.allocated);
}

void end_lease(Block& block) {
  // A graph may have been replayed on any stream.
  block.held_until = block.captured ? everything() : Clock();
  for (Stream* stream : block.recorded) merge(block.held_until, stream->clock);
  block.recorded.clear();
  block.captured = false;
  block.leases.back().until = next_ticket();
  // The host is ordered with no stream, so pinned memory has no protection but this.
  if (block.place == HOST) block.leases.back().deadline = block.held_until;
  caches[block.home].freed.push_back(&block);
}

Block* block_at(const void* address) {
  auto found = blocks.find(reinterpret_cast<uintptr_t>(address));
  return found == blocks.end() ? nullptr : &found->second;
}

}  // namespace

Usage& usage(int place) {
  static Usage all[MAX_DEVICES + 1];
  return all[place - HOST];
}

void* allocate(int place, size_t size) {
  Lock lock;
  size_t capacity = place == HOST ? std::bit_ceil(size) : (size + DEVICE_GRAIN - 1) / DEVICE_GRAIN * DEVICE_GRAIN;
  Stream& stream = current_stream(place == HOST ? current_device : place);
  Stream* home = place == HOST ? nullptr : &stream;
  Block& block = stream.capture ? new_block(place, capacity, home) : cached_or_new_block(place, capacity, home);
  if (stream.capture) {
    block.captured = true;
    block.pool = stream.capture->pool;
  }
  start_lease(block, size);
  void* memory = reinterpret_cast<void*>(block.address);
  if (place == HOST) {
    counters.pins++;
    memset(memory, POISON, size);
  }
  return memory;
}

void release(void* address) {
  Lock lock;
  Block& block = *block_at(address);
  block.has_tensor = false;
  usage(block.place).allocated -= block.capacity;
  if (!block.pool) end_lease(block);
}

void record_stream(const void* address, Stream& stream) {
  Lock lock;
  Block* block = block_at(address);
  if (block && block->home != &stream) block->recorded.insert(&stream);
}

void release_pool(int64_t pool) {
  Lock lock;
  for (auto& [address, block] : blocks) {
    if (block.pool != pool) continue;
    block.pool = 0;
    if (!block.has_tensor) end_lease(block);
  }
}

void empty_cache(bool pinned) {
  Lock lock;
  if (active_capture()) return;
  // The driver waits for the device before it takes memory back.
  finish(everything());
  for (auto& [home, cache] : caches) {
    if (pinned != (home == nullptr)) continue;
    reclaim(home);
    for (auto& [capacity, ready] : cache.ready) {
      for (Block* block : ready) {
        uintptr_t address = block->address;
        usage(block->place).reserved -= capacity;
        blocks.erase(address);
        free(reinterpret_cast<void*>(address));
      }
    }
    cache.ready.clear();
  }
}

bool register_host(void* memory, size_t size) {
  Lock lock;
  auto address = reinterpret_cast<uintptr_t>(memory);
  auto next = blocks.lower_bound(address);
  if (block_around(address) || (next != blocks.end() && next->first < address + size)) return false;
  Block& block = blocks[address] = {address, size, HOST};
  block.registered = true;
  start_lease(block, size);
  usage(HOST).reserved += size;
  counters.pins++;
  return true;
}

bool unregister_host(void* memory) {
  Lock lock;
  Block* block = block_at(memory);
  if (!block || !block->registered) return false;
  usage(HOST).allocated -= block->capacity;
  usage(HOST).reserved -= block->capacity;
  blocks.erase(reinterpret_cast<uintptr_t>(memory));
  return true;
}

}  // namespace sim
