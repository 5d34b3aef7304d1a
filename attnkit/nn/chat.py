"""Lay out a conversation as a model was trained to see it, with the Jinja template in its checkpoint."""

import datetime
import json
from typing import Any, NoReturn

from attnkit.nn.checkpoint import Checkpoint, require
from attnkit.utils.files import read_bounded

_MAX_TEMPLATE_BYTES = 2**20


def render(files: Checkpoint, messages: list[dict[str, str]]) -> str:
    """The text up to where the model's answer starts. A template is a stranger's code, so it runs in a sandbox."""
    saved, jinja, sandbox = (
        files.read_optional("tokenizer_config.json") or {},
        require("jinja2"),
        require("jinja2.sandbox"),
    )
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **settings: json.dumps(x, **{"ensure_ascii": False} | settings)
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.datetime.now().strftime(form),
    }
    named = {name: x for name, x in saved.items() if name.endswith("_token") and isinstance(x, (str, dict))}
    tokens = {name: x if isinstance(x, str) else x.get("content") for name, x in named.items()}
    try:
        template = environment.from_string(_template(files, saved))
        return template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None, **tokens)
    except (jinja.TemplateError, TypeError, KeyError) as error:
        raise ValueError(f"the chat template of {files.source} failed: {error}") from error


def _template(files: Checkpoint, saved: dict[str, Any]) -> str:
    if (path := files.file("chat_template.jinja")).exists():
        return read_bounded(path, _MAX_TEMPLATE_BYTES).decode("utf-8-sig")
    if isinstance(found := saved.get("chat_template"), list):
        found = {each["name"]: each["template"] for each in found}.get("default")
    if not isinstance(found, str):
        raise ValueError(f"{files.source} has no chat template")
    return found


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"the chat template refuses this conversation: {message}")
