"""Character, byte and subword tokenizers."""

import functools
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from gptlab.config.identity import compute_digest
from gptlab.data import subwords
from gptlab.data.alphabet import to_code_points
from gptlab.data.text import validate_text
from gptlab.errors import GptlabError

if TYPE_CHECKING:
    import tokenizers

Ids = Sequence[int] | np.ndarray


class Tokenizer(ABC):
    """`bos` and `eos` frame an item, and `eos` may end a document. Running text needs neither."""

    vocab_size: int
    bos: int | None
    eos: int | None
    has_text = True  # false if tokens are only known by their ids

    def encode(self, text: str) -> np.ndarray:
        """Return the int64 tokens of `text`, normalised as a corpus is."""
        return self.encode_batch([validate_text(text, "the text")])[0].astype(np.int64)

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        """Return the concatenated tokens of normalised `texts`, and each text's token count."""

    @abstractmethod
    def decode(self, ids: Ids) -> str:
        """Return the text of `ids`, without BOS and EOS."""

    @abstractmethod
    def get_byte_length(self, token: int) -> int:
        """Return the UTF-8 size of `token` as the first token of a text."""

    @abstractmethod
    def get_state(self) -> dict[str, Any]:
        """Return the JSON values that `restore_tokenizer` takes."""

    def find_extensions(self, tokens: list[int]) -> list[int]:
        """Return the subword tokens whose text starts with that of all of `tokens`."""
        return []

    @functools.cached_property
    def hash(self) -> str:
        return compute_digest(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_tokenizer, (self.get_state(),)


class _SymbolTokenizer(Tokenizer):
    """One token per symbol, numbered from 0, or after BOS and EOS if `lines` asks for them."""

    def __init__(self, symbols: int, lines: bool) -> None:
        self.lines = lines
        self.first = 2 if lines else 0
        self.bos, self.eos = (0, 1) if lines else (None, None)
        self.vocab_size = self.first + symbols

    def _to_symbols(self, ids: Ids) -> list[int]:
        return [token - self.first for token in np.asarray(ids).tolist() if token >= self.first]


class CharTokenizer(_SymbolTokenizer):
    def __init__(self, characters: str, lines: bool) -> None:
        super().__init__(len(characters), lines)
        subwords.check_vocab_size(self.vocab_size, "data.tokenizer=char")
        self.characters = characters
        codes = to_code_points(characters)
        # The entry after the highest code point is used for all higher code points.
        self._tokens = np.full(int(codes.max()) + 2, -1, np.int32)
        self._tokens[codes] = np.arange(self.first, self.vocab_size)

    def encode_batch(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        text = "".join(texts)
        tokens = self._tokens.take(to_code_points(text), mode="clip")
        if tokens.min(initial=0) < 0:
            raise GptlabError(
                f"the vocabulary lacks {_format_characters(set(text) - set(self.characters))}: "
                "remove these characters, or train with data.tokenizer=byte."
            )
        return tokens, list(map(len, texts))

    def extend_vocabulary(self, characters: str) -> "CharTokenizer":
        """Return a copy with the missing `characters` appended, so that token ids are kept."""
        new = "".join(sorted(set(characters) - set(self.characters)))
        return CharTokenizer(self.characters + new, self.lines)

    def decode(self, ids: Ids) -> str:
        return "".join(self.characters[symbol] for symbol in self._to_symbols(ids))

    def get_byte_length(self, token: int) -> int:
        return len(self.decode([token]).encode())

    def get_state(self) -> dict[str, Any]:
        return {"kind": "char", "characters": self.characters, "lines": self.lines}


class ByteTokenizer(_SymbolTokenizer):
    def __init__(self, lines: bool) -> None:
        super().__init__(256, lines)

    def encode_batch(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        encoded = [text.encode() for text in texts]
        tokens = np.frombuffer(b"".join(encoded), np.uint8).astype(np.int16) + self.first
        return tokens, list(map(len, encoded))

    def decode(self, ids: Ids) -> str:
        return bytes(self._to_symbols(ids)).decode(errors="replace")

    def get_byte_length(self, token: int) -> int:
        return 1

    def get_state(self) -> dict[str, Any]:
        return {"kind": "byte", "lines": self.lines}


class SubwordTokenizer(Tokenizer):
    """A tokenizer of the `tokenizers` library. `definition` is the text of its tokenizer.json."""

    def __init__(
        self, kind: str, definition: str, vocab_size: int, bos: int | None, eos: int | None
    ) -> None:
        self.kind, self.definition, self.has_text = kind, definition, kind != "none"
        self.vocab_size, self.bos, self.eos = vocab_size, bos, eos

    @classmethod
    def from_backend(
        cls, kind: str, backend: "tokenizers.Tokenizer", bos: int | None, eos: int | None
    ) -> "SubwordTokenizer":
        vocab_size = max(backend.get_vocab().values(), default=0) + 1
        subwords.check_vocab_size(vocab_size, f"data.tokenizer={kind}")
        return cls(kind, backend.to_str(), vocab_size, bos, eos)

    @functools.cached_property
    def _backend(self) -> "tokenizers.Tokenizer":
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.encode_special_tokens = True  # "<|endoftext|>" in a text is text
        return backend

    def encode_batch(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        rows = [encoding.ids for encoding in encodings]
        for text, decoded in zip(texts, self._backend.decode_batch(rows), strict=True):
            # SentencePiece cannot tell a text's leading space from the one that it adds.
            if decoded not in (text, text.removeprefix(" ")):
                if not self.has_text:
                    raise GptlabError(
                        "this model has no tokenizer: give token ids, as in '7 0 12'."
                    )
                lost = set(text) - set(decoded)
                problem = f"lacks {_format_characters(lost)}" if lost else "alters the text"
                raise GptlabError(
                    f"the {self.kind} tokenizer {problem}, so its bits per byte would be unfair: "
                    "use one that keeps text as it is, such as GPT-2's or data.tokenizer=bpe."
                )
        return np.fromiter(chain.from_iterable(rows), np.int32), list(map(len, rows))

    def decode(self, ids: Ids) -> str:
        return self._backend.decode(np.asarray(ids).tolist())

    def get_byte_length(self, token: int) -> int:
        text = self.decode([token])
        if "\ufffd" not in text:
            return len(text.encode())
        # Part of a character: a byte-level token spells each byte as a letter, others as <0xE4>.
        spelling = str(self._backend.id_to_token(token))
        return 1 if spelling.startswith("<0x") else len(spelling)

    @functools.cached_property
    def _sorted_vocabulary(self) -> list[tuple[str, int]]:
        added = self._backend.get_added_tokens_decoder()
        return sorted(item for item in self._backend.get_vocab().items() if item[1] not in added)

    def find_extensions(self, tokens: list[int]) -> list[int]:
        if not self.has_text:
            return []
        prefix = "".join(str(self._backend.id_to_token(token)) for token in tokens)
        vocabulary = self._sorted_vocabulary
        start, end = (bisect_left(vocabulary, (key,)) for key in (prefix, prefix + "\U0010ffff"))
        return [token for _, token in vocabulary[start:end]]

    def get_state(self) -> dict[str, Any]:
        names = ("kind", "definition", "vocab_size", "bos", "eos")
        return {name: getattr(self, name) for name in names}


def restore_tokenizer(state: dict[str, Any]) -> Tokenizer:
    if state["kind"] == "char":
        return CharTokenizer(state["characters"], state["lines"])
    return ByteTokenizer(state["lines"]) if state["kind"] == "byte" else SubwordTokenizer(**state)


def train_bpe_tokenizer(
    texts: Iterable[str], vocab_size: int, lines: bool, has_marks: bool = False
) -> Tokenizer:
    """Train a byte-level BPE of up to `vocab_size` tokens. `has_marks` keeps marks in words."""
    backend = subwords.train_bpe(texts, vocab_size, ["<|bos|>", "<|eos|>"] * lines, has_marks)
    return SubwordTokenizer.from_backend("bpe", backend, *((0, 1) if lines else (None, None)))


def make_id_tokenizer(vocab_size: int) -> Tokenizer:
    """Return a tokenizer whose text is the token ids, separated by spaces."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    subwords.check_vocab_size(vocab_size, f"data.vocab_size={vocab_size}")
    backend = Tokenizer(models.WordLevel({str(token): token for token in range(vocab_size)}, "0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return SubwordTokenizer.from_backend("none", backend, None, None)


def load_pretrained_tokenizer(name_or_path: str) -> Tokenizer:
    """Load a Hugging Face tokenizer, whose end-of-text token serves as both BOS and EOS."""
    backend = subwords.load_pretrained(str(name_or_path))
    end = subwords.find_end_of_text(backend)
    return SubwordTokenizer.from_backend("pretrained", backend, end, end)


def _format_characters(characters: set[str]) -> str:
    more = f" and {len(characters) - 10} more" if len(characters) > 10 else ""
    return ", ".join(map(repr, sorted(characters)[:10])) + more
