"""GPT-2 in plain PyTorch, with its weights from the Hugging Face hub."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.nn import functional


class Gpt2:
    def __init__(self, repository: str, device: str) -> None:
        self.config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
        self.tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()
        weights = load_file(hf_hub_download(repository, "model.safetensors"), device)
        self.weights = {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}
        self.device = device

    def generate(self, prompt: str, tokens: int, temperature: float) -> Iterator[str]:
        unread = self.tokenizer.encode(prompt).ids[-(self.config["n_positions"] - tokens) :]
        cache, decoder = {}, self.tokenizer.decode_stream(skip_special_tokens=True)
        for _ in range(tokens):
            logits = self._next_logits(unread, cache)
            chances = (logits / max(temperature, 0.01)).softmax(0)
            token = int(chances.multinomial(1) if temperature else logits.argmax())
            if token == self.config["eos_token_id"]:
                return
            if text := decoder.step(token):  # A character may take several tokens.
                yield text
            unread = [token]

    @torch.inference_mode()
    def _next_logits(self, tokens: list[int], cache: dict[int, torch.Tensor]) -> torch.Tensor:
        """`cache` has each layer's keys and values for the earlier tokens, and gains those of `tokens`."""
        start = cache[0].shape[2] if cache else 0
        embeddings = self.weights["wte.weight"]
        x = embeddings[tokens] + self.weights["wpe.weight"][start : start + len(tokens)]
        for layer in range(self.config["n_layer"]):
            name = f"h.{layer}"
            mixed = self._linear(self._norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
            by_head = mixed.view(len(tokens), 3, self.config["n_head"], -1).permute(1, 2, 0, 3)
            cache[layer] = torch.cat([cache[layer], by_head[1:]], 2) if start else by_head[1:]
            attended = functional.scaled_dot_product_attention(by_head[0], *cache[layer], is_causal=not start)
            x = x + self._linear(attended.transpose(0, 1).flatten(1), f"{name}.attn.c_proj")
            hidden = self._linear(self._norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
            x = x + self._linear(functional.gelu(hidden, approximate="tanh"), f"{name}.mlp.c_proj")
        return embeddings @ self._norm(x[-1], "ln_f")

    def _linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(x, weight.shape, weight, bias, self.config["layer_norm_epsilon"])
