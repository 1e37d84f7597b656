// Streams are queues of work. Nothing in a queue runs until the host waits for it.
#pragma once
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "state.h"

namespace sim {

// Each piece of work gets the next ticket when the host issues it.
using Ticket = int64_t;
// A point in time on the device: for each stream's index, the last ticket that lies before that point.
using Clock = std::map<int, Ticket>;

struct Graph;
struct Stream;

struct Work {
  std::string name;
  std::function<void()> run;
  Stream* stream = nullptr;
  Ticket ticket = 0;
  Clock after;  // what must have run first
};

struct Stream {
  int index = 0, device = 0;
  std::deque<Work> queue;
  Clock clock;  // what the next piece of work will come after
  int polls = 0;
  std::shared_ptr<Graph> capture;  // if set, work goes into this graph instead of the queue
  Clock captured;                  // the same as `clock`, within that graph

  bool is_default() const;
};

struct Event {
  Clock clock;
  Ticket recorded = 0;
  int polls = 0;
  std::shared_ptr<Graph> capture;
};

Ticket next_ticket();
Ticket oldest_pending_ticket();
bool covers(const Clock& clock, const Stream& stream, Ticket ticket);
void merge(Clock& into, const Clock& other);
bool is_done(const Clock& clock);
// Everything issued so far to one device, or to all of them if `device` is negative.
Clock everything(int device = -1);

// A handle is what Python sees as `cuda_stream`. Zero means the default stream of the device.
Stream& stream_of(int64_t handle, int device);
int64_t handle_of(const Stream& stream);
Stream& new_stream(int device);
Stream& current_stream(int device);
void set_current_stream(Stream& stream);

void enqueue(Stream& stream, std::string name, std::function<void()> run);
void record(Event& event, Stream& stream);
void wait_for_event(Stream& stream, const Event& event);
void wait_for_stream(Stream& stream, Stream& other);

// The work that is running now.
const Work& running();
// Runs the work before `clock` and throws the first fault in it. The counters do not see this as a wait.
void finish(Clock clock);
// Answers `query()`.
bool poll(const Clock& clock, int& polls);

}  // namespace sim
