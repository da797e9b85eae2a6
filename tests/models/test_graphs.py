"""A whole training step, captured as a CUDA graph or compiled into some, gives the eager result."""

import pytest
import torch
from torch._dynamo.utils import counters

import seqmix
from seqmix.testing.accuracy import relative_error
from tests.layers.support import every_type

pytestmark = pytest.mark.gpu

WARM_UP, STEPS = 3, 6


def train(name, prepare):
    """The losses, and how far the weights moved. ``prepare(model, step)`` gives the step to take."""
    torch.manual_seed(0)
    config = seqmix.HybridConfig(vocab_size=64, hidden_size=128, num_heads=2, num_layers=1, layer_types=name)
    # Positions that are drawn in training would differ between the runs.
    model = seqmix.HybridLM(config).cuda().train(name != "randpe")
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(ids):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(ids[:, :-1], targets=ids[:, 1:]).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = prepare(model, step)
    losses = torch.stack([step(ids).clone() for ids in torch.randint(64, (STEPS, 2, 301)).cuda()])
    return losses, torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start


def eager(model, step):
    return step


def captured(model, step):
    graph, calls, static = torch.cuda.CUDAGraph(), [], {}

    def replay(ids):
        calls.append(ids)
        if len(calls) <= WARM_UP:
            return step(ids)
        if not static:
            static["ids"] = ids.clone()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                static["loss"] = step(static["ids"])
        static["ids"].copy_(ids)
        graph.replay()
        return static["loss"]

    return replay


def compiled(model, step):
    torch.compiler.reset()
    model.compile(mode="reduce-overhead", fullgraph=True)
    return step


@every_type
@pytest.mark.parametrize("prepare", [captured, compiled])
def test_a_training_step(name, prepare):
    counters.clear()
    with torch.cuda.stream(torch.cuda.Stream()):
        (losses, moved), (eager_losses, eagerly_moved) = train(name, prepare), train(name, eager)
        # The compiler fuses steps that eager mode rounds to bfloat16 between.
        tolerance = 3e-2 if prepare is compiled else 1e-3
        assert relative_error(moved, eagerly_moved) < tolerance
        assert relative_error(losses, eager_losses) < tolerance / 10
    assert not counters["inductor"]["cudagraph_skips"]
