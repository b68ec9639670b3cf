"""What programs can rely on, a fact a line. `python -m tests.released.surface` prints it, to be kept at a release."""

import dataclasses
import inspect
import typing

import click
import pydantic
from fastapi.openapi.utils import get_openapi

import outrider
from outrider import results
from outrider.api.engine import EngineSlot
from outrider.api.guard import Guard
from outrider.api.http.anthropic.request import CountBody, MessagesBody
from outrider.api.http.app import create_app
from outrider.api.http.openai import bodies
from outrider.api.http.responses.request import ResponsesBody
from outrider.cli import main
from outrider.client import RequestFields
from outrider.config import EngineConfig
from outrider.wire import bands, inference_pb2, worker_pb2
from outrider.workers.drafters.interface import Draft, Drafter

BODIES = {
    "/v1/chat/completions": [bodies.ChatBody],
    "/v1/completions": [bodies.CompletionBody],
    "/v1/responses": [ResponsesBody],
    "/v1/messages": [MessagesBody],
    "/v1/messages/count_tokens": [CountBody],
    "/tokenize": [bodies.TokenizeText, bodies.TokenizeChat],
    "/detokenize": [bodies.DetokenizeBody],
    "/speculation": [bodies.SpeculationSwitch],
}
REQUIRES = " requires "  # such a fact may go, where any other may not. But none may be added to what was released.


def commands():
    for name, command in main.commands.items():
        yield f"outrider {name}"
        arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
        for parameter in command.params:
            spellings = [*parameter.opts, *parameter.secondary_opts]
            for spelling in [f"argument {arguments.index(parameter)}"] if parameter in arguments else spellings:
                prefix, described = f"outrider {name} {spelling}", parameter.to_info_dict()
                yield f"{prefix} takes {'nothing' if described.get('is_flag') else described['type']['param_type']}"
                yield from (f"{prefix} accepts {choice}" for choice in described["type"].get("choices", ()))
                if isinstance(described["default"], str | int | float):
                    yield f"{prefix} defaults to {described['default']}"
                if parameter.envvar:
                    yield f"{prefix} reads {parameter.envvar}"
                if parameter.required:
                    yield f"outrider {name}{REQUIRES}{spelling}"


def routes():
    app = create_app(EngineSlot(), Guard())._app
    for path, methods in get_openapi(title="-", version="-", routes=app.routes)["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    for path, schemas in BODIES.items():
        for schema in schemas:
            yield from fields(f"POST {path}", schema)


def fields(owner, schema):
    yield from (f"{owner} {name}" for name in [*schema.IGNORED, *schema.UNSUPPORTED])
    for name, field in schema.model_fields.items():
        name = field.alias or name
        yield f"{owner} {name}"
        if field.is_required():
            yield f"{owner}{REQUIRES}{name}"
        for nested in schemas_in(field.annotation):
            yield from fields(f"{owner} {name}", nested)


def schemas_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from schemas_in(argument)


def protobuf():
    for file in (inference_pb2.DESCRIPTOR, worker_pb2.DESCRIPTOR):
        for message in file.message_types_by_name.values():
            yield from message_fields(message)
        for enum in file.enum_types_by_name.values():
            yield from (f"enum {enum.full_name}.{value.name} = {value.number}" for value in enum.values)
        for method in (method for service in file.services_by_name.values() for method in service.methods):
            returned = "stream " * method.server_streaming + method.output_type.name
            yield f"rpc {method.full_name}({'stream ' * method.client_streaming}{method.input_type.name}) {returned}"


def message_fields(message):
    for field in message.fields:
        label = "repeated" if field.is_repeated else "optional" if field.has_presence else "plain"
        named = field.message_type or field.enum_type
        yield f"field {field.full_name} = {field.number}, {label} {named.name if named else f'type {field.type}'}"
    for nested in message.nested_types:
        yield from message_fields(nested)


def python():
    for name in outrider.__all__:
        yield f"outrider.{name}"
        if inspect.isclass(exported := getattr(outrider, name)):
            yield from members(f"outrider.{name}", exported)
    for name in ("Usage", "SpeculationStats", "Timings", "TokenLogprob", "TokenOrigin", "ToolCall"):
        yield from (f"a result's {name}.{field.name}" for field in dataclasses.fields(getattr(results, name)))
    yield from (f"request keyword {name}" for name in RequestFields.__annotations__)
    yield from parameters("outrider.LLM keywords", EngineConfig)
    yield from (f"{bands.__name__}.{name}" for name in dir(bands) if name.isupper() and not name.startswith("_"))
    yield from members(f"{Drafter.__module__}.Drafter", Drafter)
    yield from parameters("Draft.add_chain", Draft.add_chain)


def members(owner, kind):
    yield from (f"{owner} is a {base.__name__}" for base in kind.__mro__[1:] if issubclass(base, Exception))
    if dataclasses.is_dataclass(kind):
        yield from (f"{owner}.{field.name}" for field in dataclasses.fields(kind))
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_") or name in ("__init__", "__enter__", "__aenter__"):
            yield from parameters(f"{owner}.{name}", function)


def parameters(owner, function):
    yield f"{owner} is {'async' if inspect.iscoroutinefunction(function) else 'called'}"
    yield owner
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            yield f"{owner} takes {parameter.kind.description} arguments"
            continue
        place = "by name" if parameter.kind is parameter.KEYWORD_ONLY else f"at {position}"
        if parameter.default is parameter.empty:
            yield f"{owner} takes {parameter.name} {place}"
            yield f"{owner}{REQUIRES}{parameter.name}"
        else:
            yield f"{owner} takes {parameter.name} {place}, by default {parameter.default!r}"


def surface():
    return {*commands(), *routes(), *protobuf(), *python()}


if __name__ == "__main__":
    print("\n".join(sorted(surface())))
