"""Generate text from a prompt."""

import argparse
import itertools
import sys
from collections.abc import Iterator, Sequence

from attnkit.device.formats import DTYPES
from attnkit.nn import chat, generation_config, sampling
from attnkit.nn.checkpoint import Checkpoint
from attnkit.nn.loading import load
from attnkit.nn.tokenizer import Tokenizer
from attnkit.utils.errors import UnsupportedError
from attnkit.utils.printing import printable

_TOKENS, _CHAT_TOKENS = 40, 1024


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m attnkit.nn", description=__doc__, allow_abbrev=False)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder (default: %(default)s)")
    parser.add_argument(
        "--chat", action="store_true", help="put the prompt in the model's chat template, and print the answer"
    )
    parser.add_argument("--system", metavar="TEXT", help="a system message for --chat")
    most = f"the most (default: {_TOKENS}, or {_CHAT_TOKENS} with --chat)"
    parser.add_argument("--new_tokens", "--new-tokens", type=int, metavar="N", help=most)
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="sample; it needs --seed")
    parser.add_argument("--top_k", "--top-k", type=int, metavar="K", help="sample among the likeliest K")
    parser.add_argument(
        "--top_p", "--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P"
    )
    parser.add_argument("--seed", type=int)
    parser.add_argument(
        "--ignore_generation_config",
        "--ignore-generation-config",
        action="store_true",
        help="run a model that asks for beams, a repetition penalty or the like without them",
    )
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    given = parser.parse_args(arguments)
    try:
        for piece in _generate(given):
            print(printable(piece), end="", flush=True)
        print()
    except (ValueError, OSError, UnsupportedError, FloatingPointError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    return 0


def _generate(given: argparse.Namespace) -> Iterator[str]:
    if not given.prompt:
        raise ValueError("the prompt is empty")
    if given.system is not None and not given.chat:
        raise ValueError("--system needs --chat")
    params = {name: getattr(given, name) for name in ("temperature", "top_k", "top_p", "seed")}
    sampling.check(**params)  # before any download
    files = Checkpoint(given.model)
    tokenizer, settings = Tokenizer(files), generation_config.read(files)
    if (unsupported := generation_config.unsupported(settings)) and not given.ignore_generation_config:
        raise ValueError(
            f"{given.model} asks for {', '.join(unsupported)}, which is not supported; "
            "to generate without that, pass --ignore_generation_config"
        )
    ends = generation_config.end_tokens(settings, default=tokenizer.id_of("<|endoftext|>"))
    if given.chat:
        said = {"system": given.system, "user": given.prompt}
        messages = [{"role": role, "content": text} for role, text in said.items() if text is not None]
        prompt = tokenizer.encode(chat.render(files, messages), add_special_tokens=False)
    else:
        prompt = tokenizer.encode(given.prompt)
    if not prompt:
        raise ValueError("the tokenizer makes no token of the prompt")

    model = load(given.model, given.device, given.dtype)
    room = max(1, model.config.context - len(prompt))
    count = given.new_tokens if given.new_tokens is not None else min(room, _CHAT_TOKENS) if given.chat else _TOKENS
    tokens = (token for _, token in model.stream([prompt], count, **params))
    if not given.chat:
        yield given.prompt
    yield from tokenizer.pieces(prompt, itertools.takewhile(lambda token: token not in ends, tokens))


if __name__ == "__main__":
    sys.exit(main())
