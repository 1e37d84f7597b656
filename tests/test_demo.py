"""`fusedstep demo`, as its users run it."""

import contextlib
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from distributed.world import start, wait

from fusedstep.cli import main
from fusedstep.cli.demo import checkpoint, command, recipe, timing, training
from fusedstep.cli.demo.corpus import Corpus
from fusedstep.cli.demo.model import next_byte_loss, transformer
from fusedstep.cli.demo.ranks import Ranks

STEPS = 24  # past one periodic checkpoint
TEXT = "".join(f"{n} times {n % 7} makes {n * (n % 7)}, the café’s waiter said.\n" for n in range(60))
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def demo(*arguments):
    """The exit status, standard output and standard error, on one thread like the processes that tests start."""
    out, err, threads = io.StringIO(), io.StringIO(), torch.get_num_threads()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.MonkeyPatch.context() as patch:
        patch.setattr(command, "_SAMPLE", 8)
        patch.setattr(command, "_ROUNDS", 1)
        torch.set_num_threads(1)
        try:
            status = main(["demo", *map(str, arguments)])
        except SystemExit as exit:
            status = exit.code
        finally:
            torch.set_num_threads(threads)
    return status, out.getvalue(), err.getvalue()


def succeeds(*arguments):
    status, out, err = demo(*arguments)
    assert status == 0, err
    return out


def refuses(cause, *arguments):
    status, out, err = demo(*arguments)
    assert status != 0 and not out
    assert err.count("\n") == 1 and cause in err


def logged(directory):
    return [json.loads(line) for line in (directory / "log.jsonl").read_text().splitlines()]


def assert_same_run(path, other):
    ours, theirs = torch.load(path), torch.load(other)
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    assert (ours["done"], ours["stepper"]["loss_scale"]) == (theirs["done"], theirs["stepper"]["loss_scale"])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "sums.txt"
    path.write_text(TEXT, encoding="utf-16", newline="\r\n")
    return path


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, text):
    """A directory with the checkpoint, logs and output of a run that nothing interrupted."""
    directory = tmp_path_factory.mktemp("unbroken")
    out = succeeds(text, "--steps", STEPS, "--resume", directory / "run.pt", "--logdir", directory)
    (directory / "out").write_text(out, encoding="utf-8")
    return directory


def torchs_losses(steps, precision="fp32", scale=1):
    """Of torch's AdamW, on fp32 masters."""
    corpus, model, losses = Corpus(TEXT, "text"), transformer(0, recipe.PRECISIONS[precision]), []
    masters = {param: param.detach().float().clone() for param in model.parameters()}
    optimizer = torch.optim.AdamW(masters.values(), **recipe.ADAMW)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: recipe.SCHEDULE(done + 1))
    for index in range(steps):
        loss = next_byte_loss(model, corpus.batch(0, index))
        for master, gradient in zip(masters.values(), torch.autograd.grad(loss * scale, list(masters)), strict=True):
            master.grad = gradient.float() / scale
        torch.nn.utils.clip_grad_norm_(masters.values(), recipe.CLIP)
        optimizer.step()
        scheduler.step()
        for param, master in masters.items():
            param.data.copy_(master)
        losses.append(loss.item())
    return losses


def test_it_follows_the_loss_of_torchs_adamw(unbroken):
    losses = torchs_losses(STEPS)
    records = logged(unbroken)
    assert [record["loss"] for record in records] == pytest.approx(losses, rel=1e-4)
    assert losses[-1] < losses[0] / 2
    assert min(record["clip_factor"] for record in records) < 1


def test_it_reports_the_result_and_the_speed(unbroken):
    out = (unbroken / "out").read_text(encoding="utf-8")
    assert f"(utf_16), {len(TEXT.encode()):,} bytes" in out
    assert float(re.search(r"held-out loss: (\S+)", out)[1]) < 3
    assert "sample:\n" in out and "back end: numba\n" in out
    assert len(re.findall(r"step: [\d.]+ ms, [\d.]+% of an iteration", out)) == 2
    assert out.endswith("run: fusedstep bench\n")


def test_logdir_holds_statistics_and_events(unbroken):
    assert logged(unbroken)[-1]["tensors"].keys() == dict(transformer(0).named_parameters()).keys()
    assert len(list(unbroken.glob("events.out.tfevents.*"))) == 1


def test_logdir_works_without_tensorboard(text, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.summary.writer.record_writer", None)
    status, _, err = demo(text, "--steps", 1, "--logdir", tmp_path)
    assert status == 0 and "pip install tensorboard" in err and len(logged(tmp_path)) == 1


def test_the_default_text_and_another_seed(tmp_path):
    assert "pydoc_data.topics" in succeeds("--steps", 1, "--seed", 5, "--logdir", tmp_path)
    expected = next_byte_loss(transformer(5), Corpus.python_manual().batch(5, 0))
    assert logged(tmp_path)[0]["loss"] == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize(("precision", "scale"), [("bf16", 1), ("fp16", 2**16)])
def test_16_bits_follow_torch_on_fp32_masters_and_resume_exactly(precision, scale, text, tmp_path):
    options = text, "--precision", precision, "--resume"
    assert "on fp32 masters" in succeeds(*options, tmp_path / "whole.pt", "--steps", 6, "--logdir", tmp_path)
    for steps in (3, 6):
        succeeds(*options, tmp_path / "halves.pt", "--steps", steps)
    assert_same_run(tmp_path / "whole.pt", tmp_path / "halves.pt")
    assert {w.dtype for w in torch.load(tmp_path / "whole.pt")["model"].values()} == {recipe.PRECISIONS[precision]}
    for record, loss in zip(logged(tmp_path), torchs_losses(6, precision, scale), strict=True):
        assert (record["loss"], record["loss_scale"]) == (pytest.approx(loss, rel=1e-4), scale)


@pytest.mark.parametrize(
    ("spec", "rate", "clip_factor"),
    [
        ("SGD, lr=0.5, clip=0.25", 0.5, lambda norm: 0.25 / norm),
        ("adam_inverse_sqrt,lr=1e-3,warmup_init_lr=1e-5", 1e-5, lambda norm: min(1, 1 / norm)),
        ("bertadam,lr=1e-3,max_grad_norm=1e3", 1e-3, lambda norm: 1),
        ("rprop,lr=1e-3", 1e-3, lambda norm: min(1, 1 / norm)),
    ],
)
def test_a_spec_is_clipped_where_it_can_be_and_otherwise_runs_as_written(spec, rate, clip_factor, text, tmp_path):
    succeeds(text, "--steps", 1, "--optimizer", spec, "--logdir", tmp_path)
    [record] = logged(tmp_path)
    assert record["applied"] and record["lr"] == pytest.approx([rate])
    assert record["clip_factor"] == pytest.approx(clip_factor(record["grad_norm"]), rel=1e-4)


@pytest.mark.filterwarnings("ignore:fusedstep skipped")
def test_divergence_ends_with_a_line(text):
    status, _, err = demo(text, "--steps", 2, "--optimizer", "sgd,lr=1e30")
    assert status == 1 and "diverged" in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.txt"], "cannot read absent.txt: No such file"),
        (["."], "cannot read ."),
        (["short.txt"], "short.txt is too short"),
        (["empty.txt"], "empty.txt is too short"),
        (["--steps", "0"], "--steps: 0"),
        (["--steps", "many"], "'many'"),
        (["--seed", "-1"], "--seed: -1"),
        (["--precision", "fp8"], "'fp8'"),
        (["--optimizer", "adamm"], "did you mean"),
        (["--optimizer", "adam,lr=-1"], "lr: -1"),
        (["--logdir", "short.txt"], "cannot write logs in short.txt"),
        (["--resume", "."], "cannot resume from ."),
        (["--resume", "short.txt/run.pt"], "cannot resume from short.txt/run.pt"),
        (["--parallel", "ddp"], "torchrun"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("Too few words.")
    (tmp_path / "empty.txt").touch()
    refuses(cause, *arguments)


def test_several_processes_need_a_mode(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    refuses("--parallel ddp")


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def resaved(change):
    def damage(data):
        buffer = io.BytesIO()
        torch.save(change(torch.load(io.BytesIO(data))), buffer)
        return buffer.getvalue()

    return damage


@pytest.mark.parametrize(
    ("damage", "arguments", "cause"),
    [
        (lambda data: b"", [], "damaged"),
        (lambda data: data[: len(data) // 2], [], "damaged"),
        (flipped, [], "damaged"),
        (resaved(lambda state: state["model"]), [], "not a checkpoint of this demo"),
        (resaved(lambda state: state | {"model": transformer(0, width=32).state_dict()}), [], "do not fit"),
        (resaved(lambda state: state | {"stepper": {}}), [], "Stepper"),
        (resaved(lambda state: state | {"done": -1}), [], "-1"),
        (resaved(lambda state: state | {"text": "0"}), [], "another text"),
        (bytes, ["--precision", "bf16"], "--precision fp32, not with --precision bf16"),
        (bytes, ["--optimizer", "lion"], "the default optimizer, not with --optimizer lion"),
        (bytes, ["--seed", 1], "--seed 0, not with --seed 1"),
        (bytes, ["--steps", 5], f"at step {STEPS}, past --steps 5"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(damage, arguments, cause, text, unbroken, tmp_path):
    path, data = tmp_path / "run.pt", damage((unbroken / "run.pt").read_bytes())
    path.write_bytes(data)
    refuses(cause, text, "--resume", path, *arguments)
    assert path.read_bytes() == data


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    checkpoint.save(tmp_path / "run.pt", {"done": 1})
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ValueError, match="No space left"):
        checkpoint.save(tmp_path / "run.pt", {"done": 2})
    assert checkpoint.load(tmp_path / "run.pt")["done"] == 1
    assert os.listdir(tmp_path) == ["run.pt"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_after_the_step_that_it_meets(number, text, tmp_path, monkeypatch):
    def interrupted(model, rows):
        signal.raise_signal(number)
        return next_byte_loss(model, rows)

    handler = signal.getsignal(number)
    monkeypatch.setattr(training, "next_byte_loss", interrupted)
    status, out, _ = demo(text, "--resume", tmp_path / "run.pt")
    assert status == 128 + number and "stopped at step 1 of" in out
    assert torch.load(tmp_path / "run.pt")["done"] == 1
    assert signal.getsignal(number) == handler


def as_rank(rank, variables, arguments):
    os.environ.update(ENVIRONMENT, **variables, RANK=str(rank))
    out = succeeds(*arguments)
    assert ("held-out loss" in out and "back end: numba" in out) if rank == 0 else not out


def test_killed_it_resumes_to_the_weights_of_an_unbroken_run(text, unbroken, tmp_path):
    path, log = tmp_path / "killed.pt", tmp_path / "log.jsonl"
    options = [text, "--resume", path, "--logdir", tmp_path, "--steps", str(STEPS)]
    [process] = start(1, as_rank, {}, options).processes
    try:
        while not log.exists() or log.read_text().count("\n") <= training.SAVE_EVERY:
            assert process.is_alive()
            time.sleep(0.02)
    finally:
        process.kill()
        process.join()
    saved = torch.load(path)["done"]
    assert saved >= training.SAVE_EVERY
    assert f"at step {saved}" in succeeds(*options)
    assert_same_run(path, unbroken / "run.pt")


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return str(free.getsockname()[1])


def on_two_processes(*arguments):
    """With torchrun's variables, but without its seconds of imports."""
    wait(start(2, as_rank, {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}, arguments))


def under_torchrun(*arguments):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port"]
    line = [sys.executable, *torchrun, free_port(), "-m", "fusedstep", "demo", *map(str, arguments)]
    result = subprocess.run(line, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("held-out loss") == 1 and "back end: numba" in result.stdout


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_two_processes_take_over_from_one_and_hand_back(mode, text, unbroken, tmp_path):
    options = [text, "--resume", tmp_path / "run.pt", "--logdir", tmp_path, "--steps"]
    succeeds(*options, 2)
    on_two_processes(*options, 5, "--parallel", mode)
    succeeds(*options, 8)
    for ours, theirs in zip(logged(tmp_path), logged(unbroken)[:8], strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "precision", "scale"), [("fsdp", "bf16", 1), ("ddp", "fp16", 2**16)])
def test_two_processes_in_16_bits(mode, precision, scale, text, tmp_path):
    under_torchrun(text, "--steps", 6, "--parallel", mode, "--precision", precision, "--logdir", tmp_path)
    # Each rank rounds its own gradient to 16 bits, where one process rounds their sum.
    losses = [record["loss"] for record in logged(tmp_path)]
    assert losses == pytest.approx(torchs_losses(6, precision, scale), rel=1e-3)


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [(1, 2.5, "fusedstep's step was 2.5 times"), (3, 2, "torch's step was 1.5 times"), (1, 1.05, "neither")],
)
def test_the_last_lines_say_who_was_faster(ours, theirs, words):
    assert words in command._speed(timing.Timing(ours, theirs, 10, "peer", ("numba",)))


def test_muon_is_routed_and_timed_against_torchs():
    chosen = recipe.Recipe(optimizer="muon,lr=0.01")
    routing = chosen.build_optimizer(chosen.model()).routing
    assert [routing[name] for name in ("0.weight", "1.qkv.weight", "9.1.weight")] == ["adamw", "muon", "adamw"]
    status, out, _ = demo("--steps", 1, "--optimizer", chosen.optimizer)
    assert status == 0 and "clip_grad_norm_ + Muon + AdamW" in out


def test_schedule_free_is_scored_at_its_average():
    run = training.Training(recipe.Recipe(optimizer="adamwschedulefree"), Corpus(TEXT, "text"), Ranks())
    run.run(2, None)
    in_training = run.model[0].weight.clone()
    assert not run.whole_model()[0].weight.equal(in_training)
