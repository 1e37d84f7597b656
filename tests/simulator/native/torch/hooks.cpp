// The two interfaces through which torch asks a kind of device about its devices, streams and events.
#include <ATen/Context.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "bridge.h"

namespace sim {
namespace {

int index_of(c10::Device device) {
  TORCH_CHECK(device.index() < settings.devices, "CUDA error: invalid device ordinal");
  return device.has_index() ? device.index() : current_device;
}

c10::Stream to_torch(const Stream& stream) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, stream.device), handle_of(stream));
}

Event& event_at(void* event) { return *static_cast<Event*>(event); }

Event& uncaptured_event_at(void* event) {
  TORCH_CHECK(!event_at(event).capture, "CUDA error: operation not permitted on an event recorded in a capture");
  return event_at(event);
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return settings.devices; }
  Device getDevice() const override { return Device(c10::kCUDA, current_device); }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    synchronize(everything(index_of(Device(c10::kCUDA, index))), "a wait for the device");
  }

  c10::Stream getStream(Device device) const override { return to_torch(current_stream(index_of(device))); }
  c10::Stream getDefaultStream(Device device) const override { return to_torch(stream_of(0, index_of(device))); }
  c10::Stream getNewStream(Device device, int) const override { return to_torch(new_stream(index_of(device))); }
  c10::Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream previous = getStream(stream.device());
    set_current_stream(from_torch(stream));
    return previous;
  }
  bool isStreamCapturing(const c10::Stream& stream) const override { return bool(from_torch(stream).capture); }
  bool queryStream(const c10::Stream& stream) const override {
    return poll(from_torch(stream).clock, from_torch(stream).polls);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronize(from_torch(stream).clock, "a wait for a stream");
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data.get(), from_torch(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device, c10::EventFlag) const override {
    TORCH_CHECK(device < 0 || device == stream.device_index(), "the event belongs to another device than the stream");
    if (!*event) *event = new Event;
    sim::record(event_at(*event), from_torch(stream));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) wait_for_event(from_torch(stream), event_at(event));
  }
  bool queryEvent(void* event) const override {
    return !event || poll(uncaptured_event_at(event).clock, event_at(event).polls);
  }
  // As in torch, the sync debug mode lets this wait pass.
  void synchronizeEvent(void* event) const override {
    if (!event) return;
    forbid_during_capture("a wait for an event");
    counters.event_waits++;
    finish(uncaptured_event_at(event).clock);
  }
  // Nothing takes time here. A millisecond for each piece of work keeps programs from dividing by zero.
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return event_at(end).recorded - event_at(start).recorded;
  }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return settings.devices; }
  c10::DeviceIndex deviceCount() const override { return settings.devices; }
  c10::DeviceIndex current_device() const override { return sim::current_device; }
  c10::DeviceIndex getCurrentDevice() const override { return sim::current_device; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(index_of(c10::Device(c10::kCUDA, index)));
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index_of(c10::Device(c10::kCUDA, index)));
  }
};

}  // namespace

Stream& from_torch(const c10::Stream& stream) { return stream_of(stream.id(), index_of(stream.device())); }

void synchronize(const Clock& clock, const std::string& what) {
  forbid_during_capture(what);
  TORCH_CHECK(settings.sync_debug_mode != 2, "called a synchronizing CUDA operation: ", what);
  if (settings.sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation: ", what);
  Lock lock;
  counters.waits++;
  finish(clock);
}

void install_hooks() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  // Torch reads its registry of hooks only once, perhaps while it is imported, and then keeps an object that says
  // "no CUDA". Building ours in that object's place is what lets the simulator be installed after torch.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  at::globalContext().lazyInitDevice(c10::kCUDA);
}

}  // namespace sim
