"""Fine-tunes distilgpt2 on Python's language reference with Hugging Face's Trainer, in pure bf16."""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, TrainingArguments, set_seed

from fusedstep.integrations import FusedTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--output", default="runs/finetune")
parser.add_argument("--tiny", action="store_true", help="a small random model on bytes, with no download")
args = parser.parse_args()

set_seed(0)
text = " ".join(" ".join(topics.values()).split())
if args.tiny:
    config = GPT2Config(vocab_size=256, n_positions=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, tokens = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), list(text.encode())
else:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.bfloat16)
    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, verbose=False).input_ids

# FusedTrainer builds fs.AdamW from these arguments, and hands it max_grad_norm.
trainer = FusedTrainer(
    model=model,
    args=TrainingArguments(
        output_dir=args.output,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-2 if args.tiny else 5e-5,
        max_grad_norm=1.0,
        logging_steps=5,
        use_cpu=not torch.accelerator.is_available(),
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, 64, 64)],
)
trainer.train()
