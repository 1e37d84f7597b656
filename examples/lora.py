"""Trains LoRA adapters for distilgpt2 on Python's language reference, with peft and Hugging Face's Trainer."""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, TrainingArguments, set_seed

import fusedstep as fs
from fusedstep.integrations import FusedTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--output", default="runs/lora")
parser.add_argument("--tiny", action="store_true", help="a small random model on bytes, with no download")
args = parser.parse_args()

set_seed(0)
text = " ".join(" ".join(topics.values()).split())
if args.tiny:
    config = GPT2Config(vocab_size=256, n_positions=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, tokens = AutoModelForCausalLM.from_config(config), list(text.encode())
else:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, verbose=False).input_ids
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True))

trainer = FusedTrainer(
    model=model,
    args=TrainingArguments(
        output_dir=args.output,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        logging_steps=5,
        use_cpu=not torch.accelerator.is_available(),
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, 64, 64)],
    # Any fusedstep class and keywords. Frozen weights get no state.
    optimizer_cls_and_kwargs=(fs.AdamW, {"spike_guard": fs.SpikeGuard()}),
)
trainer.train()
model.save_pretrained(args.output)
