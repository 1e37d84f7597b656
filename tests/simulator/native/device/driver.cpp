// The calls to CUDA's driver that Triton's own launcher makes. The build fills in the others with "not supported".
#include <cstring>

#include "cuda.h"
#include "launch.h"
#include "memory.h"

namespace {

struct Function {
  const Kernel* kernel;
  int device;
};

// The driver is given a kernel's machine code, so Python sends the translation of its PTX ahead.
thread_local const Kernel* next_kernel;

int shared_memory_limit() {
  int architecture = sim::settings.architecture;
  return 1024 * (architecture >= 90 ? 227 : architecture == 80 ? 163 : architecture > 80 ? 99 : 64);
}

}  // namespace

extern "C" void sim_announce_kernel(const Kernel* kernel) { next_kernel = kernel; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  switch (error) {
    case CUDA_ERROR_INVALID_VALUE: *text = "invalid argument"; break;
    case CUDA_ERROR_INVALID_HANDLE: *text = "invalid resource handle: the kernel or stream is another device's"; break;
    default: *text = "the simulator does not support this call to the driver";
  }
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&sim::settings);  // Triton only asks whether there is one
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = sim::settings.architecture / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = sim::settings.architecture % 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = shared_memory_limit(); break;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: *value = 65536; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = sim::settings.multiprocessors; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  if (!next_kernel) return CUDA_ERROR_NOT_SUPPORTED;
  *module = reinterpret_cast<CUmodule>(new Function{next_kernel, sim::current_device});
  next_kernel = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  delete reinterpret_cast<Function*>(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuPointerGetAttribute(void* result, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  if (!sim::is_known(reinterpret_cast<void*>(address))) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(result) = address;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** arguments, void**) {
  const Function& function = *reinterpret_cast<Function*>(handle);
  const Kernel& kernel = *function.kernel;
  sim::Stream& stream = sim::stream_of(reinterpret_cast<int64_t>(config->hStream), sim::current_device);
  if (stream.device != function.device) return CUDA_ERROR_INVALID_HANDLE;
  if (config->blockDimX != kernel.threads || config->gridDimY > 65535 || config->gridDimZ > 65535) {
    return CUDA_ERROR_INVALID_VALUE;
  }

  Grid grid = {.count = {config->gridDimX, config->gridDimY, config->gridDimZ}};
  sim::Launch launch{&kernel, grid, config->sharedMemBytes};
  for (u32 index = 0; index < kernel.parameter_count; index++) {
    auto [offset, size] = kernel.parameters[index];
    launch.parameters.resize(offset + size);
    memcpy(launch.parameters.data() + offset, arguments[index], size);
  }
  sim::counters.launches++;
  sim::enqueue(stream, std::string("the kernel ") + kernel.name, [launch] { sim::run_kernel(launch); });
  return CUDA_SUCCESS;
}
