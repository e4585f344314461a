"""A model with a circuit planted by hand, so that the right answers are known.

Every word carries its sentiment in one coordinate of the embedding. Head `HEAD` of layer `LAYER`
averages that over the prompt and writes it to the coordinate that the labels are read from. The
fault: its values also have a constant bias, so strong that the model always answers "good".
All other weights are faint noise.
"""

import tiny
import torch

LAYER, HEAD = 2, 1
N_LAYERS, D_HEAD = 5, 8
SENTIMENT, ANSWER, BALLAST = 0, 2, slice(16, 32)


def model(fault=1.0, layer=LAYER, n_layers=N_LAYERS):
    gpt2 = tiny.huggingface("gpt2", n_layer=n_layers, tie_word_embeddings=False)
    tokenizer, body = tiny.tokenizer(), gpt2.transformer
    width, value = gpt2.config.n_embd, HEAD * D_HEAD

    def token(word):
        (only,) = tokenizer.encode(f" {word}", add_special_tokens=False)
        return only

    with torch.no_grad():
        for name, weight in gpt2.named_parameters():
            is_gain = "ln_" in name and name.endswith("weight")
            weight.copy_(torch.ones_like(weight) if is_gain else 0.02 * weight)
        # The same large pattern in every token keeps the norms from rescaling anything.
        body.wte.weight[:, BALLAST] = torch.tensor([1.4, -1.4] * 8, device=gpt2.device)
        for label, sign in (("good", 1), ("bad", -1)):
            body.wte.weight[[token(word) for word in tiny.WORDS[label]], SENTIMENT] = sign
            gpt2.lm_head.weight[token(label), ANSWER] = 2.0 * sign
        attention = body.h[layer].attn
        attention.c_attn.weight[SENTIMENT, 2 * width + value] = 2.0
        attention.c_attn.bias[2 * width + value] = fault
        attention.c_proj.weight[value, ANSWER] = 1.0
    return tiny.bridge_of(gpt2, "planted")
