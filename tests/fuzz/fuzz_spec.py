"""Every string gives an optimizer that steps and saves, or a clear refusal."""

import torch
from harness import atheris, fs, is_refusal, run

from fusedstep import spec

KEYS = {name: recipe.keys() for name, recipe in spec._RECIPES.items()}
VALUES = ["0", "1", "-1", "2", "0.5", "0.999", "1e-320", "1e30", "1e300", "1e999", "nan", "true", "false", "none"]
VALUES += ["9" * 20, "9" * 400, "1_0", "٣", "int8", "bf16", "compact", "torch", "warmup_cosine", "polar_express", ""]


def text(data):
    """Mostly well formed, since random characters seldom get past the name."""

    def word(known):
        return data.ConsumeUnicode(8) if data.ConsumeIntInRange(0, 15) == 15 else data.PickValueInList(known)

    name = word(list(KEYS))
    items = [f"{word(KEYS.get(name, ['lr']))}={word(VALUES)}" for _ in range(data.ConsumeIntInRange(0, 4))]
    return ",".join([name, *items])


def test(content):
    given, weight = text(atheris.FuzzedDataProvider(content)), torch.nn.Parameter(torch.ones(2, 2))
    try:
        optimizer = fs.from_spec([weight], given)
        if hasattr(optimizer, "apply_gradients"):
            for _ in range(2):
                optimizer.apply_gradients([(torch.ones(2, 2), weight)])
            optimizer.load_state_dict(optimizer.state_dict())
    except fs.DivergedError:
        pass
    except Exception as error:
        if not is_refusal(error):
            raise AssertionError(ascii(given)) from error


if __name__ == "__main__":
    run(test)
