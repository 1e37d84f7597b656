#include "races.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "streams.h"

namespace sim {
namespace {

// A stream that nobody waits for would otherwise keep the footprints of all later work alive.
constexpr size_t FOOTPRINTS_KEPT = 4096;

struct Span {
  uintptr_t begin, end;
};
using Spans = std::vector<Span>;

struct Footprint {
  std::string name;
  const Stream* stream;
  Ticket ticket, finished;
  Spans reads, writes;
};

auto& history = immortal<std::deque<Footprint>>();
auto& footprint = immortal<Footprint>();
bool watching = false;

void append(Spans& spans, Span span) {
  if (!spans.empty() && spans.back().begin <= span.begin && span.begin <= spans.back().end) {
    spans.back().end = std::max(spans.back().end, span.end);
  } else {
    spans.push_back(span);
  }
}

Spans sorted_and_joined(Spans spans) {
  std::sort(spans.begin(), spans.end(), [](Span a, Span b) { return a.begin < b.begin; });
  Spans joined;
  for (Span span : spans) append(joined, span);
  return joined;
}

bool overlap(const Spans& first, const Spans& second) {
  auto a = first.begin(), b = second.begin();
  while (a != first.end() && b != second.end()) {
    if (a->end <= b->begin) {
      ++a;
    } else if (b->end <= a->begin) {
      ++b;
    } else {
      return true;
    }
  }
  return false;
}

// Work that had finished before the running work was issued is ordered by the host's wait for it.
bool is_unordered(const Footprint& earlier) {
  const Work& work = running();
  if (earlier.stream == work.stream || earlier.finished <= work.ticket) return false;
  return !covers(work.after, *earlier.stream, earlier.ticket);
}

}  // namespace

void start_footprint(bool other_streams_are_busy) {
  const Work& work = running();
  Ticket oldest = std::min(work.ticket, oldest_pending_ticket());
  while (!history.empty() && (history.front().finished <= oldest || history.size() > FOOTPRINTS_KEPT)) {
    history.pop_front();
  }
  // A program with one stream pays nothing.
  watching = other_streams_are_busy || std::any_of(history.begin(), history.end(), is_unordered);
  footprint = {work.name, work.stream, work.ticket, next_ticket()};
}

bool is_taking_footprint() { return watching; }

void add_to_footprint(uintptr_t address, size_t size, bool writes) {
  if (watching) append(writes ? footprint.writes : footprint.reads, {address, address + size});
}

void check_footprint() {
  if (!watching) return;
  footprint.reads = sorted_and_joined(std::move(footprint.reads));
  footprint.writes = sorted_and_joined(std::move(footprint.writes));
  for (const Footprint& other : history) {
    if (!is_unordered(other)) continue;
    if (overlap(footprint.writes, other.writes) || overlap(footprint.writes, other.reads) ||
        overlap(footprint.reads, other.writes)) {
      throw std::runtime_error("a race with " + other.name + ": their streams use the same memory with no wait");
    }
  }
  history.push_back(std::move(footprint));
}

}  // namespace sim
