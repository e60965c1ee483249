import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2LMHeadModel

TEXT = "ROMEO: O, speak again , café 日本 <|endoftext|> <|bos|>\tdon 't  stop .\n"


@pytest.fixture
def text(tmp_path):
    """A corpus, text.txt, with all that a tokenizer might trip over."""
    (tmp_path / "text.txt").write_text("".join(f"{n} {TEXT}" for n in range(30)), encoding="utf-8")
    return TEXT


@pytest.fixture
def tiny_gpt2(tmp_path):
    """Saves a random GPT-2, made by `transformers`, to the directory gpt2, and returns it."""

    def save_model(**changes):
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator([TEXT] * 2, 280, 2, False, ["<|endoftext|>"])
        sizes = {"vocab_size": 280, "n_positions": 48, "n_embd": 16, "n_layer": 2, "n_head": 2}
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(**sizes | changes, bos_token_id=0, eos_token_id=0))
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.4)
        model.save_pretrained(tmp_path / "gpt2")
        tokenizer.save(str(tmp_path / "gpt2/tokenizer.json"))
        tokenizer.save_model(str(tmp_path / "gpt2"))
        return model.eval()

    return save_model
