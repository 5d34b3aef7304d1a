"""Generate text from a prompt."""

import argparse
import sys
from collections.abc import Sequence

from attnkit.arrays import DTYPES
from attnkit.errors import UnsupportedError
from attnkit.nn import gpt2

_END = "<|endoftext|>"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m attnkit.nn", description=__doc__, allow_abbrev=False)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder (default: %(default)s)")
    parser.add_argument("--new_tokens", "--new-tokens", type=int, default=40, metavar="N", help="(default: 40)")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="sample; it needs --seed")
    parser.add_argument("--top_k", "--top-k", type=int, metavar="K", help="sample among the likeliest K")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    given = parser.parse_args(arguments)
    try:
        print(_generate(given))
    except (ValueError, OSError, UnsupportedError, FloatingPointError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    return 0


def _generate(given: argparse.Namespace) -> str:
    if not given.prompt:
        raise ValueError("the prompt is empty")
    tokenizers, path = gpt2.require("tokenizers"), gpt2.fetch(given.model, "tokenizer.json") / "tokenizer.json"
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # it raises nothing narrower
        raise ValueError(f"cannot read {path}: {error}") from error
    prompt = list(tokenizer.encode(given.prompt).ids)
    sampling = {name: getattr(given, name) for name in ("temperature", "top_k", "seed")}
    tokens = gpt2.load_gpt2(given.model, given.device, given.dtype).generate([prompt], given.new_tokens, **sampling)
    return given.prompt + tokenizer.decode(tokens[0, len(prompt) :].tolist(), skip_special_tokens=False).split(_END)[0]


if __name__ == "__main__":
    sys.exit(main())
