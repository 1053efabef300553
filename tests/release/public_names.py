"""Everything that users can name, as lines of text. A compatible version has all the lines of an earlier one.

The packages are imported inside the functions, so that make_fixtures.py can first select the release's.
"""

import argparse
import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path


def _callable(name, function):
    """A new optional parameter only adds a line; a new required one changes the first."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name} requires ({', '.join(required)})"
    for index, p in enumerate(parameters):
        place = "" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f" at {index}"
        default = "" if p.default is p.empty else f" = {p.default!r}"
        yield f"{name} takes {p.name}{default}, {p.kind.description}{place}"


def _object(name, value):
    if not inspect.isclass(value):
        yield from _callable(name, value)
    elif issubclass(value, Exception):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
    elif issubclass(value, tuple):
        yield f"{name} is the tuple ({', '.join(value._fields)})"
    elif dataclasses.is_dataclass(value):
        yield from (f"{name} has {field.name}" for field in dataclasses.fields(value))
    else:
        for member, item in inspect.getmembers_static(value):
            if member in ("__enter__", "__call__") or not member.startswith("_"):
                yield f"{name} has {member}"
                yield from _callable(f"{name}.{member}", item) if inspect.isfunction(item) else ()


def _module(name, members=None):
    module = import_module(name)
    for member in members or module.__all__:
        yield from _object(f"{name}.{member}", getattr(module, member))


def python():
    yield from _module("kernelgen_client")
    yield from _callable("kernelgen_client.Client", import_module("kernelgen_client").Client)
    yield from _module("kernelgen_client.quantize", ["Compressed", "compress", "from_matmul_nbits"])
    yield from _module("kernelgen_client.tuning", ["Tuning"])


def pytorch():
    yield from _module("kernelgen_client.torch")


def _fields(place, schema, definitions):
    """A JSON schema's fields at any depth, with their defaults and the values that they can take."""
    if "$ref" in schema:
        yield from _fields(place, definitions[schema["$ref"].rpartition("/")[2]], definitions)
    for part in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _fields(place, part, definitions)
    if isinstance(schema.get("items"), dict):
        yield from _fields(f"{place}[]", schema["items"], definitions)
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{place} may be {value!r}"
    if isinstance(schema.get("default"), str | int | float):
        yield f"{place} is {schema['default']!r} by default"
    for name, field in schema.get("properties", {}).items():
        yield f"{place} has {name}"
        yield from _fields(f"{place}.{name}", field, definitions)


def configs():
    for op, model in import_module("kernelgen.config").OPS.items():
        schema = model.model_json_schema()
        yield from _fields(op, schema, schema.get("$defs", {}))


def commands():
    for name in import_module("kernelgen_service.cli").COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"kernelgen_service.cli.{name}").configure(parser)
        yield f"kernelgen {name}"
        for action in parser._actions:
            for flag in action.option_strings or [action.dest.upper()]:
                yield f"kernelgen {name} {flag}" + " (no value)" * (action.nargs == 0)
                yield from (f"kernelgen {name} {flag} {choice}" for choice in action.choices or ())


def variables():
    for name in import_module("kernelgen_service.settings").Settings.model_fields:
        yield f"the service reads KERNELGEN_{name.upper()}"
    for path in Path(import_module("kernelgen_client").__file__).parent.rglob("*.py"):
        for whole, suffix in re.findall(r'"((?:KERNELGEN|OMP|XDG)_[A-Z_]+)"|_setting\("(\w+)"\)', path.read_text()):
            yield f"the client reads {whole or 'KERNELGEN_' + suffix}"


def routes(http):
    """Of the running service that `http` is connected to."""
    schema = http.get("/openapi.json").json()
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield route
            yield from (f"{route} takes {parameter['name']}" for parameter in operation.get("parameters", ()))
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            lines = _fields(route, body, schema["components"]["schemas"])
            yield from (line for line in lines if not line.startswith(f"{route}.config"))  # `configs` has those
    yield from (f"target {target['name']}" for target in http.get("/v1/targets").json()["targets"])


def listings(http):
    """Each kind of name, and a function that lists them."""
    kinds = {kind.__name__: kind for kind in (python, pytorch, configs, commands, variables)}
    return kinds | {"routes": lambda: routes(http)}
