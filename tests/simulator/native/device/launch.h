// Runs the threads of a translated kernel, one at a time.
#pragma once
#include <vector>

#include "kernel.h"

namespace sim {

struct Launch {
  const Kernel* kernel;
  Grid grid;
  u32 shared_size;
  std::vector<char> parameters;
};

void run_kernel(const Launch& launch);

}  // namespace sim
