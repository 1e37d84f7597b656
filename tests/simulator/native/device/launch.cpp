#include "launch.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>

#include "memory.h"
#include "races.h"

namespace sim {
namespace {

constexpr u32 LANES = 32;

struct Warp {
  std::array<Thread, LANES> threads;
  std::array<Stop, LANES> stops;
  std::array<u64, LANES> offers;
};

// The launch that is running. Its accesses come here without it, from the translated code.
const Kernel* kernel;
auto& shared_memory = immortal<std::vector<char>>();
std::array<Region, 16> recent_regions;
size_t regions_found;
std::array<u64, LANES> last_on_bus[3];
size_t transfers[3];

const Region& region_for(u64 address, u32 size) {
  for (const Region& region : recent_regions) {
    if (region.holds(address, size)) return region;
  }
  Region region = reach(address, size);
  if (region.place != HOST && region.place != running().stream->device) {
    throw std::runtime_error("an illegal memory access to another device, cuda:" + std::to_string(region.place));
  }
  return recent_regions[regions_found++ % recent_regions.size()] = region;
}

void count_on_bus(u64 address, u32 size, Access access) {
  // Lanes that ask for the same address share one transfer, and ptxas merges the repeats of a load in Triton 3.6's PTX.
  if (std::ranges::count(last_on_bus[access], address)) return;
  last_on_bus[access][transfers[access]++ % LANES] = address;
  if (access != WRITE) counters.bytes_to_device += size;
  if (access != READ) counters.bytes_to_host += size;
}

void check_alignment(u64 address, u32 size) {
  if (address & (size - 1)) throw std::runtime_error("a misaligned address for " + std::to_string(size) + " bytes");
}

bool lies_in(const void* start, size_t length, u64 address, u32 size) {
  auto begin = reinterpret_cast<uintptr_t>(start);
  return Region{begin, begin + length}.holds(address, size);
}

// Lanes take turns at each access to global memory, and those that have fallen behind go first. So a warp keeps step,
// as it does on a device: all its lanes have read a number before one of them overwrites it.
bool run_lanes_behind(Warp& warp, const Grid& grid) {
  int behind = -1;
  for (u32 lane = 0; lane < LANES; lane++) {
    int position = warp.threads[lane].position;
    if (warp.stops[lane] == AT_MEMORY && (behind < 0 || position < behind)) behind = position;
  }
  for (u32 lane = 0; lane < LANES; lane++) {
    Thread& thread = warp.threads[lane];
    if (warp.stops[lane] == AT_MEMORY && thread.position == behind) warp.stops[lane] = kernel->run(&thread, &grid);
  }
  return behind >= 0;
}

// A warp runs alone as far as the next barrier, so that a missing barrier gives a wrong result.
Stop run_warp(Warp& warp, const Grid& grid) {
  do {
    warp.stops.fill(AT_MEMORY);
    while (run_lanes_behind(warp, grid)) continue;
    for (u32 lane = 0; lane < LANES; lane++) {
      if (warp.threads[lane].position != warp.threads[0].position) {
        throw std::runtime_error("the lanes of a warp did not all reach the same barrier or shuffle");
      }
      warp.offers[lane] = warp.threads[lane].offer;
    }
  } while (warp.stops[0] == AT_WARP);
  return warp.stops[0];
}

void run_block(const Launch& launch, const Grid& grid, std::vector<Warp>& warps) {
  shared_memory.assign(launch.shared_size, char(POISON));
  std::vector<Warp*> unfinished;
  for (Warp& warp : warps) {
    unfinished.push_back(&warp);
    for (Thread& thread : warp.threads) {
      thread.position = 0;
      std::copy(launch.parameters.begin(), launch.parameters.end(), thread.local);
    }
  }
  // Any one order of warps hides half of the races between them.
  if (grid.id[0] % 2) std::reverse(unfinished.begin(), unfinished.end());
  while (!unfinished.empty()) std::erase_if(unfinished, [&](Warp* warp) { return run_warp(*warp, grid) == AT_EXIT; });
}

}  // namespace

void run_kernel(const Launch& launch) {
  kernel = launch.kernel;
  recent_regions.fill({});
  for (auto& addresses : last_on_bus) addresses.fill(0);

  std::vector<u64> registers(size_t(kernel->threads) * kernel->registers);
  std::vector<char> local(size_t(kernel->threads) * kernel->local_size);
  std::vector<Warp> warps(kernel->threads / LANES);
  for (u32 id = 0; id < kernel->threads; id++) {
    Warp& warp = warps[id / LANES];
    warp.threads[id % LANES] = {.id = id,
                                .offers = warp.offers.data(),
                                .registers = registers.data() + id * kernel->registers,
                                .local = local.data() + id * kernel->local_size};
  }

  // A device promises no order of blocks, and a kernel that counts on one usually counts on first to last.
  Grid grid = launch.grid;
  for (u64 block = u64(grid.count[0]) * grid.count[1] * grid.count[2]; block-- > 0;) {
    grid.id[0] = block % grid.count[0];
    grid.id[1] = block / grid.count[0] % grid.count[1];
    grid.id[2] = block / grid.count[0] / grid.count[1];
    run_block(launch, grid, warps);
  }
}

extern "C" void* sim_global(Thread*, u64 address, u32 size, Access access) {
  check_alignment(address, size);
  if (access != READ || !lies_in(kernel->tables, kernel->tables_size, address, size)) {
    if (region_for(address, size).place == HOST) count_on_bus(address, size, access);
    if (access != ATOMIC) add_to_footprint(address, size, access == WRITE);
  }
  return reinterpret_cast<void*>(address);
}

extern "C" void* sim_local(Thread* thread, u64 address, u32 size, Access) {
  check_alignment(address, size);
  if (u64(u32(address)) + size > kernel->local_size) throw std::runtime_error("an illegal local address");
  return thread->local + u32(address);
}

extern "C" void* sim_generic(Thread* thread, u64 address, u32 size, Access access) {
  if (!lies_in(thread->local, kernel->local_size, address, size)) return sim_global(thread, address, size, access);
  return sim_local(thread, address - reinterpret_cast<u64>(thread->local), size, access);
}

extern "C" void* sim_shared(Thread*, u64 address, u32 size, Access) {
  check_alignment(address, size);
  if (u64(u32(address)) + size > shared_memory.size()) throw std::runtime_error("an illegal shared address");
  return shared_memory.data() + u32(address);
}

extern "C" void sim_trap() { throw std::runtime_error("the kernel trapped"); }

}  // namespace sim
