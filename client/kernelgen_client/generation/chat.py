"""Renders a chat template as Transformers does. A template is code from the model's author, so it runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from kernelgen_client.errors import ArgumentError, ConfigError

_REASONING = ("reasoning_content", "thinking", "reasoning")  # templates differ in their name for it


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _PlainNamespace(Namespace):
    """Refuses names such as `__html__`, whose values Jinja's filters would call outside the sandbox."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _with_reasoning(message: Mapping[str, Any]) -> dict[str, Any]:
    for name in _REASONING:
        if message.get(name) is not None:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return dict(message)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _raise_exception
        sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        sandbox.globals["namespace"] = _PlainNamespace
        sandbox.globals["dict"] = lambda *args, **kwargs: dict(*args, **kwargs)  # the class has methods that write
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"the chat template, line {error.lineno}: {error.message}") from None
        self._variables = {**special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        for place, message in enumerate(messages):
            if not (isinstance(message, Mapping) and "role" in message):
                raise ArgumentError(f"prompt[{place}]: expected a dict with a role and content, got {message!r:.80}")
        try:
            return self._template.render(self._variables | dict(variables), messages=[*map(_with_reasoning, messages)])
        except SecurityError as error:
            raise ConfigError(f"the chat template does what its sandbox forbids: {error}") from None
        except Exception as error:  # a template can raise whatever Python's operators do
            raise ArgumentError(f"prompt: the chat template refuses these messages: {error}") from error
