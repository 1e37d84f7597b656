#include "streams.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "graphs.h"
#include "races.h"

namespace sim {
namespace {

// As in torch, each device has a default stream and a pool of 32 that are handed out in turn.
constexpr int STREAMS_PER_DEVICE = 33;
// The first queries say "not yet", which exercises that branch of a program. A later one lets a polling loop end.
constexpr int POLLS_UNTIL_DONE = 3;

auto& streams = immortal<std::map<int, Stream>>();
thread_local std::array<int64_t, MAX_DEVICES> current_handles{};
Ticket tickets = 1;
const Work* running_work = nullptr;

Stream& stream_at(int index) {
  Lock lock;
  Stream& stream = streams[index];
  stream.index = index;
  stream.device = index / STREAMS_PER_DEVICE;
  return stream;
}

bool is_pending(int stream, Ticket ticket) {
  const auto& queue = streams[stream].queue;
  return !queue.empty() && queue.front().ticket <= ticket;
}

// Where streams are free to run in any order, the newest work goes first. That is the order least like the program's.
Stream* choose_stream(const Clock& goal) {
  Stream* chosen = nullptr;
  for (auto [index, ticket] : goal) {
    Stream& stream = streams[index];
    if (!is_pending(index, ticket) || !is_done(stream.queue.front().after)) continue;
    if (!chosen || stream.queue.front().ticket > chosen->queue.front().ticket) chosen = &stream;
  }
  return chosen;
}

bool others_are_busy(const Stream& stream) {
  auto is_busy = [&](const auto& entry) { return entry.first != stream.index && !entry.second.queue.empty(); };
  return std::any_of(streams.begin(), streams.end(), is_busy);
}

}  // namespace

bool Stream::is_default() const { return index % STREAMS_PER_DEVICE == 0; }

Ticket next_ticket() { return tickets; }

Ticket oldest_pending_ticket() {
  Ticket oldest = tickets;
  for (const auto& [index, stream] : streams) {
    if (!stream.queue.empty()) oldest = std::min(oldest, stream.queue.front().ticket);
  }
  return oldest;
}

bool covers(const Clock& clock, const Stream& stream, Ticket ticket) {
  auto entry = clock.find(stream.index);
  return entry != clock.end() && entry->second >= ticket;
}

void merge(Clock& into, const Clock& other) {
  for (auto [index, ticket] : other) into[index] = std::max(into[index], ticket);
}

bool is_done(const Clock& clock) {
  return std::none_of(clock.begin(), clock.end(), [](auto entry) { return is_pending(entry.first, entry.second); });
}

Clock everything(int device) {
  Lock lock;
  Clock clock;
  for (const auto& [index, stream] : streams) {
    if (device < 0 || stream.device == device) merge(clock, stream.clock);
  }
  return clock;
}

Stream& stream_of(int64_t handle, int device) { return stream_at(handle ? handle : device * STREAMS_PER_DEVICE); }

int64_t handle_of(const Stream& stream) { return stream.is_default() ? 0 : stream.index; }

Stream& new_stream(int device) {
  Lock lock;
  static std::array<int, MAX_DEVICES> handed_out{};
  return stream_at(device * STREAMS_PER_DEVICE + 1 + handed_out[device]++ % (STREAMS_PER_DEVICE - 1));
}

Stream& current_stream(int device) { return stream_of(current_handles[device], device); }

void set_current_stream(Stream& stream) { current_handles[stream.device] = handle_of(stream); }

void enqueue(Stream& stream, std::string name, std::function<void()> run) {
  Lock lock;
  Ticket ticket = tickets++;
  if (stream.capture) {
    stream.capture->nodes.push_back({std::move(name), std::move(run), &stream});
    stream.captured[stream.index] = ticket;
    return;
  }
  // Finished work orders nothing any more, and would make the clock grow with every stream that was ever waited for.
  std::erase_if(stream.clock, [](auto entry) { return !is_pending(entry.first, entry.second); });
  stream.queue.push_back({std::move(name), std::move(run), &stream, ticket, stream.clock});
  stream.clock[stream.index] = ticket;
  stream.polls = 0;
}

void record(Event& event, Stream& stream) {
  Lock lock;
  event = {stream.capture ? stream.captured : stream.clock, tickets, 0, stream.capture};
}

void wait_for_event(Stream& stream, const Event& event) {
  Lock lock;
  if (stream.capture || event.capture) return wait_in_capture(stream, event);
  merge(stream.clock, event.clock);
}

void wait_for_stream(Stream& stream, Stream& other) {
  Event event;
  record(event, other);
  wait_for_event(stream, event);
}

const Work& running() { return *running_work; }

void finish(Clock clock) {
  Lock lock;
  std::string fault;
  // A real fault ruins the process's context. Here the rest still runs, so that the next test finds a clean device.
  while (Stream* stream = choose_stream(clock)) {
    Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    running_work = &work;
    try {
      start_footprint(others_are_busy(*stream));
      work.run();
      check_footprint();
    } catch (const std::exception& error) {
      if (fault.empty()) fault = "CUDA error in " + work.name + ": " + error.what();
    }
    running_work = nullptr;
  }
  if (!fault.empty()) throw std::runtime_error(fault);
}

bool poll(const Clock& clock, int& polls) {
  Lock lock;
  forbid_during_capture("a query");
  if (!is_done(clock) && ++polls >= POLLS_UNTIL_DONE) finish(clock);
  return is_done(clock);
}

}  // namespace sim
