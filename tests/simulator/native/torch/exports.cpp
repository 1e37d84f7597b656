// What library.py calls. A function that can fail returns its message, or null.
#include "bridge.h"

using namespace sim;

namespace {

const char* message_of(const std::function<void()>& action) {
  static thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

auto& graphs = immortal<std::map<int64_t, std::shared_ptr<Graph>>>();

}  // namespace

extern "C" {

Settings* sim_settings() { return &settings; }

Counters* sim_counters() { return &counters; }

Usage* sim_usage(int64_t place) { return &usage(place); }

const char* sim_install() {
  return message_of([] {
    auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
    install_hooks();
    install_storages(library);
    install_copies(library);
    install_operations(library);
  });
}

void sim_set_default_generator(c10::GeneratorImpl* generator) {
  auto shared = c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator);
  default_generator(generator->device().index()) = at::Generator(shared);
}

const char* sim_finish_everything() {
  return message_of([] { finish(everything()); });
}

const char* sim_finish_current_stream(int64_t device, const char* what) {
  return message_of([=] {
    forbid_during_capture(what);
    finish(current_stream(device).clock);
  });
}

const char* sim_synchronize_current_stream(int64_t device, const char* what) {
  return message_of([=] { synchronize(current_stream(device).clock, what); });
}

const char* sim_resize_storage(c10::StorageImpl* storage, int64_t size) {
  return message_of([=] { resize_storage(*storage, size); });
}

const char* sim_empty_pinned_cache() {
  return message_of([] { empty_cache(true); });
}

bool sim_register_host(void* address, int64_t size) { return register_host(address, size); }

bool sim_unregister_host(void* address) { return unregister_host(address); }

bool sim_is_capturing() { return bool(current_stream(current_device).capture); }

const char* sim_begin_capture(int64_t graph, int64_t pool) {
  Lock lock;
  return message_of([=] { graphs[graph] = begin_capture(current_stream(current_device), pool); });
}

const char* sim_end_capture() {
  return message_of([] { end_capture(current_stream(current_device)); });
}

const char* sim_replay(int64_t graph) {
  Lock lock;
  return message_of([=] {
    forbid_during_capture("a replay");
    replay(*graphs.at(graph));
  });
}

void sim_release_graph(int64_t graph) {
  Lock lock;
  graphs.erase(graph);
}

void sim_release_pool(int64_t pool) { release_pool(pool); }

}  // extern "C"
