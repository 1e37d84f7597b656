"""Has bitsandbytes and torchao write the checkpoints in this folder. It needs both, and the tests need neither.

Each file has the weights and the optimizer's state dict after `SAVED_AT` steps, every 13th moment as that library
decodes it, and the weights that it reaches at `ENDS_AT`.
"""

import io
from pathlib import Path

import torch

SAVED_AT, ENDS_AT = 5, 8
OPTIONS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}


def train(params, optimizer, steps):
    for step in steps:
        for param in params:
            # Sizes differ from block to block, and no random generator is involved.
            k = torch.arange(param.numel(), dtype=torch.float64)
            param.grad = ((k * k * 0.37 + step * k).sin() * (1 + k / 100)).float().view_as(param)
        optimizer.step()


def write(name, cls, shape, decode):
    params = [torch.ones(size, requires_grad=True) for size in (shape, (5,))]  # both keep a small tensor in fp32
    optimizer = cls(params, **OPTIONS)
    train(params, optimizer, range(SAVED_AT))
    torch.save(
        {"weights": [param.detach() for param in params], "optimizer": optimizer.state_dict()}, file := io.BytesIO()
    )
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    saved["moments"] = [[decode(optimizer.state[param], k).flatten()[::13].clone() for k in (1, 2)] for param in params]
    train(params, optimizer, range(SAVED_AT, ENDS_AT))
    saved["later"] = [param.detach() for param in params]
    torch.save(saved, Path(__file__).with_name(f"{name}.pt"))


def main():
    import bitsandbytes as bnb
    import torchao.optim

    def from_bnb(state, k):
        if f"qmap{k}" not in state:
            return state[f"state{k}"]
        options = {"absmax": state[f"absmax{k}"], "code": state[f"qmap{k}"], "blocksize": 256}
        return bnb.functional.dequantize_blockwise(state[f"state{k}"], **options)

    def from_torchao(state, k):
        return state["exp_avg" if k == 1 else "exp_avg_sq"].dequantize()

    write("bitsandbytes-32bit", bnb.optim.AdamW32bit, (7, 9), from_bnb)
    write("bitsandbytes-8bit", bnb.optim.AdamW8bit, (65, 65), from_bnb)  # its last block is short
    write("bitsandbytes-lion", lambda params, lr, **_: bnb.optim.Lion(params, lr), (7, 9), lambda s, k: s["state1"])
    with torch.compiler.set_stance("force_eager"):
        write("torchao-8bit", torchao.optim.AdamW8bit, (32, 128), from_torchao)
        write("torchao-4bit", torchao.optim.AdamW4bit, (32, 128), from_torchao)


if __name__ == "__main__":
    main()
