"""Trains LoRA adapters for distilgpt2 on Python's language reference, with TRL and peft."""

import argparse
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, PreTrainedTokenizerFast, set_seed
from trl import SFTConfig, SFTTrainer

from fusedstep.integrations import FusedTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--output", default="runs/lora")
parser.add_argument("--tiny", action="store_true", help="a small random model on characters, with no download")
args = parser.parse_args()

set_seed(0)
paragraphs = [" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n") if len(part) > 200]
dataset = Dataset.from_dict({"text": paragraphs[:20] if args.tiny else paragraphs})
if args.tiny:
    config = GPT2Config(vocab_size=128, n_positions=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    characters = Tokenizer(models.BPE({chr(k): k for k in range(128)}, []))
    model = AutoModelForCausalLM.from_config(config)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="\0")
else:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
has_gpu = torch.accelerator.is_available()


class FusedSFTTrainer(FusedTrainer, SFTTrainer):
    pass


trainer = FusedSFTTrainer(
    model=model,
    processing_class=tokenizer,
    train_dataset=dataset,
    peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True),
    args=SFTConfig(
        output_dir=args.output,
        optim_args="state_format=bf16",  # or another rule, such as "lion"
        learning_rate=1e-3,
        max_steps=args.steps,
        max_length=64,
        per_device_train_batch_size=2,
        use_cpu=not has_gpu,
        bf16=has_gpu,
    ),
)
trainer.train()
trainer.save_model()
