"""Tiny random models of each architecture, and a tokenizer and a task to go with them."""

import functools
import random
import tempfile

import torch
import transformers as hf
from devices import DEVICE
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformer_lens.model_bridge import TransformerBridge

import noir_lens as nl

try:
    from transformer_lens import HookedTransformer, HookedTransformerConfig
except ImportError:
    HookedTransformer = HookedTransformerConfig = None

TEMPLATE = "Review: {text}\nAnswer:"
WORDS = {
    "bad": ["awful", "dull", "poor", "weak", "grim"],
    "good": ["great", "fine", "lovely", "superb", "warm"],
    "mixed": ["uneven", "middling", "patchy", "average", "passable"],
}
FILLER = ["the", "a", "film", "plot", "cast", "was", "and", "with", "very", "quite", "story"]
WINDOW = 6

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 640}
_GROUPED = _SIZES | {"num_key_value_heads": 2}
_WIDE = _GROUPED | {"head_dim": 12}  # n_heads * d_head != d_model
_SLIDING = _WIDE | {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 20,
}
CONFIGS = {
    "gpt2": (hf.GPT2Config, {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 640}),
    "neox": (hf.GPTNeoXConfig, _SIZES),
    "llama": (hf.LlamaConfig, _GROUPED),
    "olmo": (hf.OlmoConfig, _SIZES | {"clip_qkv": 1.5}),
    "olmo2": (hf.Olmo2Config, _SIZES),
    "gemma2": (
        hf.Gemma2Config,
        _SLIDING | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (hf.Gemma3TextConfig, _SLIDING),
    "mistral": (hf.MistralConfig, _WIDE | {"sliding_window": WINDOW}),
    "qwen3": (hf.Qwen3Config, _WIDE),
}
_MULTIPLIED = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
_MULTIPLIED |= {"attention_multiplier": 0.6, "logits_scaling": 2.5}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 2, "head_dim": 16}


def _around(attention, other):
    return _GROUPED | {"layer_types": [other, attention, other]}


# These are not in every test. Their classes are named, since each takes a while to import.
UNUSUAL_CONFIGS = {
    "granite": ("GraniteConfig", _GROUPED | _MULTIPLIED),
    "falconh1": (
        "FalconH1Config",
        _GROUPED | _MAMBA | {"mamba_d_ssm": 32, "attention_out_multiplier": 0.5},
    ),
    "lfm2": ("Lfm2Config", _around("full_attention", "conv")),
    "qwen35": ("Qwen3_5TextConfig", _around("full_attention", "linear_attention") | _LINEAR),
    "bamba": ("BambaConfig", _GROUPED | _MAMBA | {"attn_layer_indices": [1]}),
    "mamba": ("MambaConfig", {"hidden_size": 32, "num_hidden_layers": 3, "state_size": 4}),
    "gemma4": (
        "Gemma4TextConfig",
        _WIDE
        | {"global_head_dim": 24, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 1000},
    ),
    "bloom": ("BloomConfig", {"hidden_size": 32, "n_layer": 3, "n_head": 4}),
}

_ROTARY = {"positional_embedding_type": "rotary", "rotary_dim": 8}
_LLAMA = _ROTARY | {"normalization_type": "RMS", "final_rms": True, "gated_mlp": True}
_LLAMA |= {"act_fn": "silu", "n_key_value_heads": 2}
_LOCAL = {"use_local_attn": True, "window_size": WINDOW, "attn_types": ["local", "global", "local"]}
_GEMMA = _LLAMA | _LOCAL | {"use_normalization_before_and_after": True, "d_head": 12}
HOOKED_CONFIGS = {
    "gpt2": {},
    "neox": _ROTARY | {"rotary_dim": 4, "parallel_attn_mlp": True},
    "llama": _LLAMA,
    "olmo": _LLAMA | {"normalization_type": "LNPre", "final_rms": False, "clip_qkv": 1.5},
    "olmo2": _LLAMA | {"original_architecture": "Olmo2ForCausalLM", "n_key_value_heads": None},
    "gemma2": _GEMMA | {"attn_scores_soft_cap": 2.0, "output_logits_soft_cap": 3.0},
    "gemma3": _GEMMA | {"use_qk_norm": True, "rotary_base_local": 100},
    "mistral": _LLAMA | _LOCAL | {"attn_types": ["local"] * 3},
    "qwen3": _LLAMA | {"use_qk_norm": True, "d_head": 12},
}

KINDS = ["bridge", "hooked"] if HookedTransformer else ["bridge"]
EVERY_MODEL = [f"{kind}-{architecture}" for kind in KINDS for architecture in CONFIGS]
SOME_MODELS = [f"{kind}-{architecture}" for kind in KINDS for architecture in ("gpt2", "gemma2")]


def task(n=40, classes=("bad", "good"), seed=0, **options):
    """Distinct texts of 4 to 14 words, three of which give the label away."""
    rng, rows = random.Random(seed), {}
    while len(rows) < n:
        label = classes[len(rows) % len(classes)]
        words = rng.choices(FILLER, k=rng.randint(1, 11)) + rng.choices(WORDS[label], k=3)
        rows[" ".join(rng.sample(words, len(words)))] = label
    return nl.Task(rows, rows.values(), **{"template": TEMPLATE, **options})


@functools.cache
def _tokenizer_folder():
    """On disk, because TransformerLens reloads the tokenizer that it is given."""
    words = [*FILLER, *WORDS, *(w for ws in WORDS.values() for w in ws), "not", "spam", "sure"]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=["<|endoftext|>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([f"Review: {word}\nAnswer:\n{word}" for word in words], trainer)
    folder = tempfile.TemporaryDirectory()
    special = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    hf.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder.name)
    return folder


def tokenizer():
    return hf.AutoTokenizer.from_pretrained(_tokenizer_folder().name)


def huggingface(architecture="gpt2", seed=0, **settings):
    config_class, defaults = (CONFIGS | UNUSUAL_CONFIGS)[architecture]
    config_class = getattr(hf, config_class) if isinstance(config_class, str) else config_class
    ids = {"vocab_size": len(tokenizer()), "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    config = config_class(**defaults | ids | settings)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    config.architectures = [type(model).__name__]
    return _randomised(model, seed).to(DEVICE)


def bridge_of(model, name):
    options = {"hf_model": model, "tokenizer": tokenizer(), "dtype": model.dtype}
    return TransformerBridge.boot_transformers(name, device=DEVICE, **options).eval()


def model(name="bridge-gpt2", seed=0, dtype=torch.float32, **settings):
    """A new model, such as "bridge-llama" or "hooked-gemma2"."""
    kind, architecture = name.split("-")
    if kind == "bridge":
        return bridge_of(huggingface(architecture, seed, **settings).to(dtype), f"{name}-{seed}")
    sizes = {"n_layers": 3, "d_model": 32, "n_heads": 4, "d_head": 8, "d_mlp": 48, "n_ctx": 640}
    config = HookedTransformerConfig(
        **sizes | {"act_fn": "gelu_new"} | HOOKED_CONFIGS[architecture] | settings,
        d_vocab=len(tokenizer()),
        model_name=f"{name}-{seed}",
        device=DEVICE,
        dtype=dtype,
    )
    return _randomised(HookedTransformer(config, tokenizer()), seed)


def label_logits(model, task, **options):
    """The reference: an ordinary call on each prompt alone."""
    ids = list(task.tokenized(model).objective.candidates)
    prompts = [torch.tensor([tokens], device=DEVICE) for tokens in task.tokens(model)]
    with torch.no_grad():
        rows = [model.run_with_hooks(prompt, **options) for prompt in prompts]
    return torch.stack([row[0, -1, ids] for row in rows]).float().cpu()


def _randomised(model, seed):
    """Weights large enough that every part matters, with gains and biases that are not 1 and 0."""
    generator = torch.Generator().manual_seed(seed + 1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator).to(weight.device)
            is_gain = weight.ndim == 1 and name.endswith((".weight", ".w"))
            weight.copy_(weight + 0.2 * noise if is_gain else 0.15 * noise)
    return model.eval()


def completions(n=4, seed=0, rivals=True, corrupted=True):
    """Prompts of several lengths. Each corrupted one has another word at some place of its own."""
    rng, rows = random.Random(seed), []
    for row in range(n):
        words = ["Review:", *rng.choices(FILLER, k=6 + row % 3)]
        other = list(words)
        other[rng.randrange(1, len(words))] = rng.choice(WORDS["mixed"])
        answer, rival = rng.choice(WORDS["good"]), rng.choice(WORDS["bad"])
        rows.append((" ".join(words), answer, rival, " ".join(other)))
    prompts, answers, wrong, others = zip(*rows, strict=True)
    return nl.Completions(
        prompts, answers, rivals=wrong if rivals else None, corrupted=others if corrupted else None
    )


def token(model, word):
    return model.tokenizer.encode(f" {word}", add_special_tokens=False)[0]
