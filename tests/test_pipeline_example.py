"""examples/pipeline.py against one process that delays each stage's weights by hand."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fusedstep.cli.demo import recipe
from fusedstep.cli.demo.corpus import Corpus
from fusedstep.cli.demo.model import next_byte_loss, transformer

EXAMPLES = Path(__file__).parents[1] / "examples"
_spec = importlib.util.spec_from_file_location("pipeline", EXAMPLES / "pipeline.py")
pipeline = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(pipeline)

STAGES, STEPS = 3, 8
# The example's main(), which also saves the weights that each rank ends with.
DRIVER = f"""
import sys
sys.path.insert(0, {str(EXAMPLES)!r})
import pipeline, torch

def recorded(corpus, mode, seed, steps, trained=pipeline.trained):
    model = trained(corpus, mode, seed, steps)
    torch.save(torch.nn.utils.parameters_to_vector(model.parameters()), f"{{mode}}-{{torch.distributed.get_rank()}}.pt")
    corpus.held_out = corpus.held_out[:8]
    return model

pipeline.trained = recorded
if __name__ == "__main__":
    pipeline.main()
"""


def vector(module):
    return parameters_to_vector(module.parameters()).detach().double()


def simulated(mode):
    """AdamW in float64. `shown[s][k]` is what stage s computes with after k updates."""
    corpus, model = Corpus.python_manual(), transformer(0)
    parts = pipeline.cut(model, STAGES)
    lags = [0 if mode == "synchronous" else STAGES - 1 - s for s in range(STAGES)]
    w = [vector(part) for part in parts]
    m, v, shown = [0.0] * STAGES, [0.0] * STAGES, [[weights] for weights in w]
    (beta1, beta2), lr = recipe.ADAMW["betas"], recipe.ADAMW["lr"]
    for t in range(1, STEPS + 1):
        for s, part in enumerate(parts):
            vector_to_parameters(shown[s][max(0, t - 1 - lags[s])].float(), part.parameters())
        model.zero_grad()
        next_byte_loss(model, corpus.batch(0, t - 1, pipeline.ROWS)).backward()
        for s, part in enumerate(parts):
            g = parameters_to_vector(p.grad for p in part.parameters()).double()
            g *= min(1, recipe.CLIP / (g.norm() + 1e-6))
            m[s], v[s] = beta1 * m[s] + (1 - beta1) * g, beta2 * v[s] + (1 - beta2) * g * g
            direction = m[s] / (1 - beta1**t) / ((v[s] / (1 - beta2**t)).sqrt() + 1e-8)
            w[s] = w[s] - lr * recipe.SCHEDULE(t) * (direction + recipe.ADAMW["weight_decay"] * w[s])
            ahead = lags[s] if mode == "predicted" else 0
            shown[s].append(w[s] - ahead * lr * recipe.SCHEDULE(t + 1) * direction)
    return torch.cat(w)


def test_each_mode_gives_the_weights_of_its_equations(tmp_path):
    (tmp_path / "driver.py").write_text(DRIVER)
    line = [sys.executable, "driver.py", f"--stages={STAGES}", f"--steps={STEPS}"]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    expected = {mode: simulated(mode) for mode in pipeline.MODES}
    for mode, weights in expected.items():
        assert f"{mode:<12} held-out loss" in result.stdout
        nearest_other = min((weights - other).norm() for other in expected.values() if other is not weights)
        for rank in range(STAGES):
            assert (torch.load(tmp_path / f"{mode}-{rank}.pt") - weights).norm() < 0.01 * nearest_other


def test_the_stages_hold_every_layer_once():
    model = transformer(0)
    for stages in range(2, 9):
        parts = pipeline.cut(model, stages)
        assert len(parts) == stages
        assert [layer for part in parts for layer in part] == list(model)
