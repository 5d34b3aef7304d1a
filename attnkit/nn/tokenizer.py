"""A checkpoint's tokenizer, set up as transformers sets it up for one prompt."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from attnkit.nn.checkpoint import Checkpoint, require

# What clean_up_tokenization_spaces strips of its spaces.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Tokenizer:
    """A tokenizer read from tokenizer.json and, where there is one, tokenizer_config.json, which overrides it."""

    def __init__(self, files: Checkpoint) -> None:
        tokenizers, path = require("tokenizers"), files.file("tokenizer.json")
        try:
            self._backend = backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # it raises nothing narrower
            raise ValueError(f"cannot read {path}: {error}") from error
        # The file keeps the settings of the last call before it was saved, which may have been for training.
        backend.no_padding()
        backend.no_truncation()
        if is_bpe := isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None

        saved = files.read_optional("tokenizer_config.json") or {}
        self._cleans_up = not is_bpe and saved.get("clean_up_tokenization_spaces")
        try:
            self._configure(saved)
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            raise ValueError(f"cannot use {files.folder / 'tokenizer_config.json'}: {error}") from error

    def _configure(self, saved: Mapping[str, Any]) -> None:
        tokenizers, backend = require("tokenizers"), self._backend
        is_gpt2s = (saved.get("tokenizer_class") or "GPT2Tokenizer").startswith("GPT2Tokenizer")
        if is_gpt2s and isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
            backend.pre_tokenizer.add_prefix_space = bool(saved.get("add_prefix_space"))
        backend.encode_special_tokens = bool(saved.get("split_special_tokens"))

        added = saved.get("added_tokens_decoder") or {}
        backend.add_tokens([tokenizers.AddedToken(**added[index]) for index in sorted(added, key=int)])
        special = [saved.get(f"{role}_token") for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
        extra = saved.get("extra_special_tokens") or saved.get("additional_special_tokens") or []
        special += extra.values() if isinstance(extra, dict) else extra
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        texts = [token if isinstance(token, str) else token["content"] for token in special if token]
        backend.add_special_tokens([text for text in texts if text not in known])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def id_of(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def pieces(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The continuation as the tokens come. What later ones may change, such as half a character, is held back."""
        new, text, given = [], "", 0
        for token in tokens:
            new.append(token)
            text = self.continuation(prompt, new)
            settled = len(text.rstrip("\N{REPLACEMENT CHARACTER}")) - (max(map(len, _SPACED)) if self._cleans_up else 0)
            yield text[given : max(given, settled)]
            given = max(given, settled)
        yield text[given:]

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        """The text that `new` adds. They are decoded after the prompt, as a decoder may drop a text's first space."""
        start, whole, alone = (self._backend.decode(x, skip_special_tokens=False) for x in (prompt, prompt + new, new))
        # New bytes that make no character can spoil the prompt's last one.
        text = whole.removeprefix(start) if whole.startswith(start) else alone
        if self._cleans_up:
            for spaced in _SPACED:
                text = text.replace(spaced, spaced.strip())
        return text
