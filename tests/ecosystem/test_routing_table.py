"""Where `Muon.for_model` sends each tensor of real architectures, which are built on the meta device.

The expected routes are model-labelled, from the architectures' own source. Each row lists what is special about one
architecture. Of the other tensors, vectors and the weights of `nn.Embedding` go to AdamW, and the rest to Muon, whole.
"""

import fnmatch

import pytest
import torch
from torch import nn

import fusedstep as fs

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

RATES = {"lr": 1.0, "embedding_lr": 2.0, "head_lr": 3.0, "vector_lr": 4.0}
THIN, EMBEDDING, HEAD, VECTOR = ("adamw", 1, True), ("adamw", 2, True), ("adamw", 3, True), ("adamw", 4, False)
POSITIONS = ("adamw", 2, False)  # a table that the model exempts from decay


def muon(split=None, dim=0, repeats=1, batched=False):
    return "muon", 1, True, batched, split, dim, repeats


EXPERTS, GATED_EXPERTS = muon(batched=True), muon(2, batched=True)
TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48, "vocab_size": 50}
TINY |= {"pad_token_id": 0}
GROUPED = TINY | {"num_key_value_heads": 2}
LABELS = {"num_labels": 20}
GPT = {"n_layer": 1, "n_embd": 32, "n_head": 4}
SEQ2SEQ = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
SEQ2SEQ |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
SPEECH = TINY | {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
LM_HEAD, CLASSIFIER = {"lm_head.weight": HEAD}, {"classifier.weight": HEAD}
MOE = LM_HEAD | {"experts.gate_up_proj": GATED_EXPERTS, "experts.down_proj": EXPERTS}
MAMBA = {"A_log": VECTOR, "conv1d.weight": THIN, "dt_proj.weight": THIN, "in_proj.weight": muon(2)}
MAMBA2 = TINY | {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 16}
LATENT = GROUPED | {"first_k_dense_replace": 0, "qk_nope_head_dim": 16, "v_head_dim": 8, "qk_rope_head_dim": 8}
XLNET = {"r_?_bias": VECTOR, "seg_embed": EMBEDDING}

TRANSFORMERS = [
    ("LlamaForCausalLM", GROUPED, LM_HEAD),
    ("LlamaForCausalLM", GROUPED | {"tie_word_embeddings": True}, {}),
    ("LlamaForSequenceClassification", GROUPED | LABELS, {"score.weight": HEAD}),
    ("LlamaModel", GROUPED, {}),
    ("Gemma2ForCausalLM", GROUPED, {}),
    ("CohereForCausalLM", GROUPED | {"use_qk_norm": True}, {"?_norm.weight": VECTOR}),
    ("OPTForCausalLM", TINY, {}),
    ("Phi3ForCausalLM", GROUPED, LM_HEAD | {"qkv_proj.weight": muon((2, 1, 1)), "gate_up_proj.weight": muon(2)}),
    (  # its fused weight is three squares long, though its parts are not squares
        "Phi3ForCausalLM",
        TINY | {"num_key_value_heads": 1, "head_dim": 16},
        LM_HEAD | {"qkv_proj.weight": muon((4, 1, 1)), "gate_up_proj.weight": muon(2)},
    ),
    ("GlmForCausalLM", GROUPED, LM_HEAD | {"gate_up_proj.weight": muon(2)}),
    (
        "GPT2LMHeadModel",
        GPT | {"add_cross_attention": True},
        {"attn.c_attn.weight": muon(3, dim=1), "crossattention.c_attn.weight": muon(2, dim=1)},
    ),
    ("GPTBigCodeForCausalLM", GPT, {"c_attn.weight": muon((4, 1, 1))}),
    ("GPTBigCodeForCausalLM", GPT | {"multi_query": False}, {"c_attn.weight": muon(3, repeats=4)}),
    ("GPTNeoXForCausalLM", TINY, LM_HEAD | {"query_key_value.weight": muon(3, repeats=4)}),
    ("BloomForCausalLM", {"n_layer": 1, "n_head": 8}, {"query_key_value.weight": muon(3, repeats=8)}),
    ("FalconForCausalLM", TINY, {"query_key_value.weight": muon((4, 1, 1))}),
    (
        "FalconForCausalLM",
        TINY | {"new_decoder_architecture": True, "num_kv_heads": 2},
        {"query_key_value.weight": muon((2, 1, 1), repeats=2)},
    ),
    ("MptForCausalLM", {"n_layers": 1}, {"Wqkv.weight": muon(3)}),
    ("CodeGenForCausalLM", {"n_layer": 1}, LM_HEAD | {"qkv_proj.weight": muon(3, repeats=4)}),
    ("MixtralForCausalLM", GROUPED, MOE),
    ("MixtralForCausalLM", GROUPED | {"num_local_experts": 4}, MOE | {"gate.weight": THIN}),
    ("Qwen3MoeForCausalLM", GROUPED, MOE),
    (
        "DeepseekV3ForCausalLM",
        LATENT,
        MOE | {"kv_a_proj_with_mqa.weight": muon((64, 1)), "kv_b_proj.weight": muon((2, 1), repeats=4)},
    ),
    ("Llama4ForCausalLM", GROUPED, MOE | {"experts.gate_up_proj": muon(2, dim=1, batched=True)}),
    (
        "GptOssForCausalLM",
        GROUPED,
        MOE | {"experts.gate_up_proj": muon(2, dim=1, repeats=48, batched=True), "*_proj_bias": VECTOR},
    ),
    (
        "DbrxForCausalLM",
        {"n_layers": 1, "n_heads": 16, "attn_config": {"rope_theta": 1e4, "kv_n_heads": 1}},
        LM_HEAD | {"Wqkv.weight": muon((16, 1, 1)), "router.layer.weight": THIN, "experts.mlp.??": muon(4)},
    ),
    ("MambaForCausalLM", TINY, MAMBA),
    (
        "MambaForCausalLM",
        TINY | {"time_step_rank": 8},
        MAMBA | {"dt_proj.weight": muon(), "x_proj.weight": muon((1, 2, 2))},
    ),
    ("Mamba2ForCausalLM", MAMBA2, LM_HEAD | {"conv1d.weight": THIN, "in_proj.weight": muon((8, 8, 2, 2, 1))}),
    ("Mamba2ForCausalLM", MAMBA2 | {"num_heads": 4, "head_dim": 16}, LM_HEAD | {"conv1d.weight": THIN}),
    ("JambaForCausalLM", GROUPED, LM_HEAD | MAMBA),
    ("RwkvForCausalLM", TINY | {"num_hidden_layers": 2}, {"head.weight": HEAD}),
    ("RecurrentGemmaForCausalLM", GROUPED, {"conv_1d.weight": THIN, "*gate_weight": EXPERTS, "*gate_bias": VECTOR}),
    ("XLNetLMHeadModel", {"n_layer": 1}, XLNET),
    ("XLNetForSequenceClassification", {"n_layer": 1} | LABELS, XLNET | {"logits_proj.weight": HEAD}),
    ("BertModel", TINY, {}),
    ("BertForPreTraining", TINY, {"seq_relationship.weight": HEAD}),
    ("BertForTokenClassification", TINY | LABELS, CLASSIFIER),
    ("RobertaForMaskedLM", TINY, {}),
    ("RobertaForSequenceClassification", TINY | LABELS, {"classifier.out_proj.weight": HEAD}),
    ("RobertaForSequenceClassification", TINY | {"num_labels": 32}, {"classifier.out_proj.weight": HEAD}),
    ("DistilBertForSequenceClassification", {"n_layers": 1} | LABELS, CLASSIFIER),
    ("DebertaForMaskedLM", TINY, {"in_proj.weight": muon(3, repeats=4)}),
    ("ModernBertForMaskedLM", TINY, {"Wqkv.weight": muon(3), "Wi.weight": muon(2)}),
    ("AlbertForMaskedLM", TINY, {}),
    ("BartForSequenceClassification", SEQ2SEQ | LABELS, {"classification_head.out_proj.weight": HEAD}),
    ("T5ForConditionalGeneration", {"num_layers": 1}, {"relative_attention_bias.weight": VECTOR}),
    ("WhisperForConditionalGeneration", SEQ2SEQ, {}),
    ("Wav2Vec2ForCTC", SPEECH, LM_HEAD),
    (
        "Wav2Vec2ForPreTraining",
        SPEECH | {"proj_codevector_dim": 24},
        {"codevectors": EMBEDDING, "project_q.weight": HEAD, "project_hid.weight": HEAD},
    ),
    ("ViTForImageClassification", TINY | LABELS, CLASSIFIER | {"position_embeddings": EMBEDDING}),
    (
        "DeiTForImageClassificationWithTeacher",
        TINY | LABELS,
        {"position_embeddings": EMBEDDING, "cls_classifier.weight": HEAD, "distillation_classifier.weight": HEAD},
    ),
    (
        "BeitForImageClassification",
        TINY | LABELS | {"use_relative_position_bias": True},
        CLASSIFIER | {"relative_position_bias_table": VECTOR},
    ),
    ("ViTMAEForPreTraining", TINY | {"decoder_num_hidden_layers": 1}, {"decoder_pred.weight": HEAD}),
    ("ResNetForImageClassification", {"depths": [1], "hidden_sizes": [64]} | LABELS, {"classifier.1.weight": HEAD}),
    ("SegformerForSemanticSegmentation", {"depths": [1] * 4} | LABELS, CLASSIFIER),
    ("SamVisionModel", TINY, {"pos_embed": EMBEDDING, "rel_pos_?": EMBEDDING, "qkv.weight": muon(3)}),
    ("PerceiverModel", {"num_self_attends_per_block": 1}, {"latents": EMBEDDING}),
    ("CLIPModel", {"text_config": TINY, "vision_config": TINY}, {}),
]

VIT = {"pos_embed": POSITIONS, "qkv.weight": muon(3), "head.weight": HEAD}
SWIN = {"qkv.weight": muon(3), "head.fc.weight": HEAD}
TIMM = [
    ("vit_tiny_patch16_224", {"depth": 1}, VIT),
    ("vit_tiny_patch16_224", {"depth": 1, "global_pool": "map"}, VIT | {"kv.weight": muon(2)}),
    ("vit_tiny_patch16_224", {"depth": 1, "num_classes": 0}, {"pos_embed": POSITIONS, "qkv.weight": muon(3)}),
    ("deit_tiny_distilled_patch16_224", {"depth": 1}, VIT | {"head_dist.weight": HEAD}),
    ("eva02_tiny_patch14_224", {"depth": 1, "num_classes": 20}, VIT | {"fc1.weight": muon(2)}),
    ("cait_xxs24_224", {"depth": 1}, VIT | {"proj_?.weight": THIN}),
    ("pit_ti_224", {}, VIT),
    ("swin_tiny_patch4_window7_224", {"depths": (1, 1, 1, 1)}, SWIN | {"relative_position_bias_table": VECTOR}),
    (  # its fused weights are laid out head by head, and its stages have 1, 2, 4 and 8 heads
        "maxvit_pico_rw_256",
        {},
        SWIN | {"*_bias_table": VECTOR} | {f"stages.{k}.*.qkv.weight": muon(3, repeats=2**k) for k in range(4)},
    ),
    ("maxvit_tiny_tf_224", {}, SWIN | {"relative_position_bias_table": VECTOR}),
    ("gmixer_12_224", {}, {"fc1.weight": muon(2), "head.weight": HEAD}),
    ("resnet10t", {}, {"fc.weight": HEAD}),
    ("convnext_atto", {"depths": (1, 1, 1, 1)}, {"head.fc.weight": HEAD}),
    ("test_efficientnet", {}, CLASSIFIER),
    ("mobilenetv3_small_050", {}, CLASSIFIER),
    ("vgg11", {}, {"head.fc.weight": HEAD}),
]

LLAMA, ROBERTA = ("LlamaForCausalLM", GROUPED), ("RobertaForSequenceClassification", TINY | LABELS)
PEFT = [
    (LLAMA, "LoraConfig", {"r": 8}, {}),
    (
        LLAMA,
        "LoraConfig",
        {"r": 8, "target_modules": ["q_proj", "embed_tokens", "lm_head"], "use_dora": True},
        {"lora_embedding_?.default": EMBEDDING, "lm_head.lora_?.default.weight": HEAD},
    ),
    (LLAMA, "LoraConfig", {"r": 8, "rank_pattern": {"v_proj": 4}}, {"v_proj.lora_?.default.weight": THIN}),
    (LLAMA, "LoraConfig", {"r": 8, "trainable_token_indices": [*range(10)]}, {"*_tokens_delta.default": EMBEDDING}),
    (ROBERTA, "LoraConfig", {"r": 8, "task_type": "SEQ_CLS"}, {"modules_to_save.default.out_proj.weight": HEAD}),
    (
        ("Phi3ForCausalLM", GROUPED),
        "LoraConfig",
        {"r": 8, "target_modules": ["qkv_proj"], "modules_to_save": ["gate_up_proj", "embed_tokens", "lm_head"]},
        {"gate_up_proj.modules_to_save.default.weight": muon(2), "lm_head.modules_to_save.default.weight": HEAD}
        | {"lora_B.default.weight": muon((2, 1, 1))},
    ),
    (("GPT2LMHeadModel", GPT), "LoraConfig", {"r": 8}, {"lora_B.default.weight": muon(3)}),
    (LLAMA, "AdaLoraConfig", {"total_step": 10}, {}),
    (LLAMA, "LoHaConfig", {"target_modules": ["q_proj"]}, {}),
]


def from_transformers(name, sizes):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**sizes))


def routes(optimizer):
    found = {}
    for group in optimizer.param_groups:
        route = ("muon" if group["use_muon"] else "adamw", group["lr"], group["weight_decay"] > 0)
        if group["use_muon"]:
            route += (group["batched"], group["split"], group["split_dim"], group.get("split_repeats", 1))
        found |= dict.fromkeys(group["param_names"], route)
    return found


def check(model, special):
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    expected = {}
    for name, param in model.named_parameters():
        if param.requires_grad:
            expected[name] = VECTOR if param.squeeze().dim() < 2 else EMBEDDING if id(param) in tables else muon()
    for ending, route in special.items():
        names = [name for name in expected if fnmatch.fnmatchcase(f".{name}", f"*.{ending}")]
        assert names, ending
        expected |= dict.fromkeys(names, route)
    roles = {rate for _, rate, *_ in expected.values()}
    assert routes(fs.Muon.for_model(model, **{key: rate for key, rate in RATES.items() if rate in roles})) == expected


@pytest.mark.parametrize(("name", "sizes", "special"), TRANSFORMERS, ids=[row[0] for row in TRANSFORMERS])
def test_transformers(name, sizes, special):
    with torch.device("meta"):
        check(from_transformers(name, sizes), special)


@pytest.mark.parametrize(("name", "sizes", "special"), TIMM, ids=[row[0] for row in TIMM])
def test_timm(timm, name, sizes, special):
    with torch.device("meta"):
        check(timm.create_model(name, **sizes), special)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("base", "method", "options", "special"), PEFT, ids=[row[1] for row in PEFT])
def test_peft(base, method, options, special):
    with torch.device("meta"):
        check(peft.get_peft_model(from_transformers(*base), getattr(peft, method)(**options)), special)


@pytest.mark.parametrize(
    ("name", "sizes", "special"),
    [
        ("LlamaForCausalLM", GROUPED, {"q_proj.weight": muon(4), "k_proj.weight": muon(2), "v_proj.weight": muon(2)}),
        ("Phi3ForCausalLM", GROUPED, {"qkv_proj.weight": muon(8), "gate_up_proj.weight": muon(2)}),
        ("GPT2LMHeadModel", GPT, {"c_attn.weight": muon(12, dim=1)}),
        ("GPTNeoXForCausalLM", TINY, {"query_key_value.weight": muon(12)}),
        (
            "DeepseekV3ForCausalLM",
            LATENT | {"first_k_dense_replace": 1},
            {
                "q_b_proj.weight": muon(4),
                "kv_b_proj.weight": muon((2, 1) * 4),
                "kv_a_proj_with_mqa.weight": muon((64, 1)),
            },
        ),
        ("BertModel", TINY, {"query.weight": muon(4), "key.weight": muon(4), "value.weight": muon(4)}),
        ("XLNetModel", {"n_layer": 1, "n_head": 16}, dict.fromkeys("qkv", muon(16, dim=1))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_split_for_each_head(name, sizes, special):
    with torch.device("meta"):
        found = routes(fs.Muon.for_model(from_transformers(name, sizes), 1.0, split_heads=True))
    split = {name: route for name, route in found.items() if route[0] == "muon" and route != muon()}
    assert split == {name: route for name in found for end, route in special.items() if name.endswith(f".{end}")}
