"""FusedTrainer combined with other libraries' subclasses of Trainer, in either order of bases."""

import pytest
import torch
from toy_regression import weights

import fusedstep as fs

transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")

from fusedstep.integrations import FusedTrainer  # noqa: E402

WORDS = ["<pad>", "<eos>", "a", "b", "c", "d", "e", "f"]
TEXTS = ["a b c", "d e f a", "b b", "f c a d", "e e a", "c d", "a f f", "b e d c"]
OPTIONS = {"max_steps": 3, "learning_rate": 0.01, "adam_epsilon": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.05}
OPTIONS |= {"per_device_train_batch_size": 4, "logging_steps": 1, "save_strategy": "no", "bf16": False}
OPTIONS |= {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}


def words():
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(8), strict=True)), "<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


def tokenizer():
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words(), pad_token="<pad>", eos_token="<eos>")


def language_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, pad_token_id=0, **sizes))


def sft(options):
    trl = pytest.importorskip("trl")
    given = {"train_dataset": datasets.Dataset.from_dict({"text": TEXTS}), "processing_class": tokenizer()}
    return trl.SFTTrainer, given | {"model": language_model(), "args": trl.SFTConfig(**options)}


def dpo(options):
    trl = pytest.importorskip("trl")
    data = datasets.Dataset.from_dict({"prompt": ["a "] * 8, "chosen": TEXTS, "rejected": TEXTS[::-1]})
    given = {"model": language_model(), "ref_model": language_model(), "processing_class": tokenizer()}
    return trl.DPOTrainer, given | {"train_dataset": data, "args": trl.DPOConfig(**options)}


def seq2seq(options):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=8, **sizes))
    data = [{"input_ids": row, "labels": row.flip(0)} for row in torch.randint(2, 8, (8, 4))]
    arguments = transformers.Seq2SeqTrainingArguments(**options)
    return transformers.Seq2SeqTrainer, {"model": model, "train_dataset": data, "args": arguments}


def sentences(options):
    """Its loss has a classifier of its own, which Trainer's own clipping would leave out."""
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import losses, modules

    layers = [modules.StaticEmbedding(words(), embedding_dim=8), modules.Dense(8, 8)]
    model = library.SentenceTransformer(modules=layers, device="cpu")
    data = datasets.Dataset.from_dict({"first": TEXTS, "second": TEXTS[::-1], "label": [0, 1] * 4})
    options = options | {"max_grad_norm": 0, "learning_rate_mapping": {r"linear\.weight": 0.03}}
    given = {"model": model, "train_dataset": data, "loss": losses.SoftmaxLoss(model, 8, 2)}
    return library.SentenceTransformerTrainer, given | {"args": library.SentenceTransformerTrainingArguments(**options)}


def build(library, tmp_path, bases, given=None, **options):
    torch.manual_seed(0)
    base, keywords = library(OPTIONS | {"output_dir": tmp_path} | options)
    trainer = type("Combined", bases(base), {})(**keywords, **{"optimizer_cls_and_kwargs": given} if given else {})
    return trainer, keywords.get("loss", keywords["model"])


ORDERS = {"first": lambda base: (FusedTrainer, base), "last": lambda base: (base, FusedTrainer)}


@pytest.mark.parametrize("library", [sft, dpo, seq2seq, sentences])
def test_a_subclass_reaches_its_own_weights_in_either_order(library, tmp_path):
    reference, expected = build(library, tmp_path, lambda base: (base,))
    before = weights(expected)
    reference.train()
    assert (weights(expected) - before).abs().max() > 0.01
    ways = [{}, {"optim_args": "adamw,stats=true"}, {"given": (fs.AdamW, {})}]
    for order, way in [
        (order, way) for order in ORDERS.values() for way in (ways if library is sentences else ways[:2])
    ]:
        trainer, trained = build(library, tmp_path, order, **way)
        trainer.train()
        report = trainer.optimizer.optimizer.report
        assert (report.step, bool(report.tensors)) == (3, "optim_args" in way)
        assert trainer.state.log_history[-2]["grad_norm"] == report.grad_norm
        torch.testing.assert_close(weights(trained), weights(expected), rtol=0, atol=2e-6)


@pytest.mark.parametrize("order", ORDERS)
def test_muon_takes_a_subclasss_own_rates_and_weights(order, tmp_path):
    trainer, loss = build(sentences, tmp_path, ORDERS[order], optim_args="muon")
    groups = {id(param): group for group in trainer.create_optimizer().param_groups for param in group["params"]}
    assert groups.keys() == set(map(id, loss.parameters()))
    assert (groups[id(loss.model[1].linear.weight)]["lr"], groups[id(loss.classifier.weight)]["lr"]) == (0.03, 0.01)
    assert not groups[id(loss.classifier.weight)]["use_muon"]
