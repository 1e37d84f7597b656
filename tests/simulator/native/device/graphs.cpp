#include "graphs.h"

#include <stdexcept>

namespace sim {
namespace {

auto& capturing = immortal<std::shared_ptr<Graph>>();

[[noreturn]] void spoil_capture(const std::string& reason) {
  if (capturing && capturing->failure.empty()) capturing->failure = reason;
  throw std::runtime_error("CUDA error: " + reason);
}

void join(Stream& stream) {
  stream.capture = capturing;
  stream.captured.clear();
  capturing->members.insert(&stream);
}

}  // namespace

Graph* active_capture() { return capturing.get(); }

std::shared_ptr<Graph> begin_capture(Stream& stream, int64_t pool) {
  Lock lock;
  if (stream.is_default()) throw std::runtime_error("CUDA graphs must be captured on a non-default stream");
  forbid_during_capture("a second capture");
  capturing = std::make_shared<Graph>();
  capturing->pool = pool;
  capturing->origin = &stream;
  join(stream);
  return capturing;
}

void end_capture(Stream& stream) {
  Lock lock;
  if (!capturing || capturing->origin != &stream) {
    throw std::runtime_error("a capture must end on the stream on which it began");
  }
  std::shared_ptr<Graph> graph = std::move(capturing);
  for (Stream* member : graph->members) {
    Ticket last = member->captured[member->index];
    if (last && !covers(stream.captured, *member, last) && graph->failure.empty()) {
      graph->failure = "the capturing stream has unjoined work";
    }
    member->capture = nullptr;
  }
  if (!graph->failure.empty()) throw std::runtime_error("CUDA error: the capture failed: " + graph->failure);
}

void replay(const Graph& graph) {
  Lock lock;
  counters.replays++;
  // The order of issue satisfies every dependency, so one stream can run the branches of a graph too.
  for (const Work& node : graph.nodes) enqueue(current_stream(graph.origin->device), node.name, node.run);
}

void forbid_during_capture(const std::string& what) {
  Lock lock;
  if (capturing) spoil_capture("operation not permitted when stream is capturing: " + what);
}

void wait_in_capture(Stream& stream, const Event& event) {
  if (!event.capture) spoil_capture("dependency created on uncaptured work in another stream");
  if (event.capture != capturing) spoil_capture("the event was recorded in a capture that has ended");
  if (stream.is_default()) spoil_capture("operation would make the default stream depend on a capturing stream");
  if (!stream.capture) join(stream);
  merge(stream.captured, event.clock);
}

}  // namespace sim
