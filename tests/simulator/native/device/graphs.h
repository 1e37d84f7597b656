// A graph is the work that was issued during a capture, kept so that it can be queued again and again.
#pragma once
#include <set>
#include <vector>

#include "streams.h"

namespace sim {

struct Graph {
  int64_t pool = 0;  // owns the memory that is allocated during the capture
  std::vector<Work> nodes;
  Stream* origin = nullptr;
  std::set<Stream*> members;  // the origin, and the streams that joined by waiting for it
  std::string failure;
};

// Returns the graph that is being captured, or null.
Graph* active_capture();
std::shared_ptr<Graph> begin_capture(Stream& stream, int64_t pool);
void end_capture(Stream& stream);
void replay(const Graph& graph);

// Throws if a capture is under way. As on a real device, the capture is then spoiled.
void forbid_during_capture(const std::string& what);
void wait_in_capture(Stream& stream, const Event& event);

}  // namespace sim
