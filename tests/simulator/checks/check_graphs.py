"""CUDA graphs."""

import copy

import pytest
import simulator
import torch
from small_kernels import increment, ones
from torch import nn


@pytest.fixture
def graph():
    return torch.cuda.CUDAGraph()


def test_a_capture_runs_nothing_and_a_replay_goes_by_address(graph):
    source, target, steps = torch.zeros(8).pin_memory(), torch.zeros(8).pin_memory(), ones(1)
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        x = source.cuda(non_blocking=True)
        target.copy_(increment(x, x) * steps.add_(1), non_blocking=True)
    assert not torch.cuda.is_current_stream_capturing()
    assert (steps.item(), target[0]) == (1, 0)
    for value, expected in ((1, 4), (2, 9)):
        source.fill_(value)
        with simulator.count() as counts:
            graph.replay()
            assert target[0] != expected
        assert target[0] == expected
        assert counts == simulator.Counts(replays=1, bytes_to_device=32, bytes_to_host=32)


def test_a_training_step_replays(graph):
    model = nn.Sequential(nn.Embedding(10, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 10)).cuda()
    models = [model, copy.deepcopy(model)]
    optimizers = [torch.optim.AdamW(each.parameters(), capturable=True) for each in models]
    tokens = torch.randint(10, (6,), device="cuda")

    def step(which):
        optimizers[which].zero_grad()
        nn.functional.cross_entropy(models[which](tokens), tokens).backward()
        nn.utils.clip_grad_norm_(models[which].parameters(), 0.1)
        optimizers[which].step()

    step(0)
    step(1)
    with torch.cuda.graph(graph):
        step(0)
    for _ in range(3):
        tokens.random_(10)
        graph.replay()
        step(1)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


def test_each_replay_draws_new_random_numbers(graph):
    with torch.cuda.graph(graph):
        x = torch.rand(8, device="cuda")
    graph.replay()
    first = x.clone()
    graph.replay()
    assert not first.equal(x)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x, event: x.sum().item(),
        lambda x, event: x.nonzero(),
        lambda x, event: x.copy_(torch.ones(8), non_blocking=True),
        lambda x, event: torch.cuda.synchronize(),
        lambda x, event: event.synchronize(),
        lambda x, event: event.query(),
        lambda x, event: event.wait(),
    ],
)
def test_a_wait_is_an_error_and_spoils_the_capture(graph, wait):
    x, event = ones(), torch.cuda.current_stream().record_event()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="captur"):
            wait(x, event)
        with pytest.raises(RuntimeError, match="the capture failed"):
            graph.capture_end()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


def test_a_stream_that_joins_a_capture_must_be_waited_for(graph):
    x, main, side = ones(), torch.cuda.Stream(), torch.cuda.Stream()

    def capture(graph, join):
        with torch.cuda.stream(main), torch.cuda.graph(graph, stream=main):
            side.wait_stream(main)
            with torch.cuda.stream(side):
                x.add_(1)
            if join:
                main.wait_stream(side)

    with pytest.raises(RuntimeError, match="unjoined"):
        capture(torch.cuda.CUDAGraph(), join=False)
    capture(graph, join=True)
    graph.replay()
    assert x.tolist() == [2] * 8


def test_memory_from_a_capture_is_reserved_while_a_graph_of_its_pool_lives(graph):
    x, second = ones(1000), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.copy_(x + 1)
    with torch.cuda.graph(second, pool=graph.pool()):
        x.copy_(x * 2)
    reserved = torch.cuda.memory_reserved()
    graph.replay()
    graph.reset()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved
    second.replay()
    del second
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved - 2 * 4096
    assert x[0] == 4


def test_a_replay_fails_if_its_input_was_freed(graph):
    x, y = ones(), ones()
    with torch.cuda.graph(graph):
        y.add_(x)
    del x
    graph.replay()
    with pytest.raises(RuntimeError, match="freed before"):
        y.cpu()
