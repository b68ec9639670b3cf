"""Thirty schemas of the kinds that users send, each with a request that suits it."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, Field, HttpUrl


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Address(BaseModel):
    city: str = Field(description="The city", max_length=30)
    postcode: str = Field(pattern=r"^\d{5}$")


class Person(BaseModel):
    name: str
    age: int = Field(ge=0, le=120)
    address: Address = Field(description="Where they live")
    nickname: str | None = None


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0, lt=10)


class Dog(BaseModel):
    kind: Literal["dog"]
    colour: Colour = Colour.RED


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


class Node(BaseModel):
    value: int
    next: "Node | None" = None


class Event(BaseModel):
    id: uuid.UUID
    day: datetime.date
    page: HttpUrl


class Shape(BaseModel):
    corner: tuple[int, int]
    sizes: dict[Literal["width", "height"], int]
    scale: float = Field(gt=0, le=2.5)


def obj(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def string(**keywords):
    return STRING | keywords


def array(items, **keywords):
    return {"type": "array", "items": items} | keywords


STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
SCHEMAS = {
    "a person with a name, an age and an address": Person.model_json_schema(),
    "an address": Address.model_json_schema(),
    "a pet's owner": Owner.model_json_schema(),
    "a linked list of two numbers": Node.model_json_schema(),
    "an event with an id, a day and a page": Event.model_json_schema(),
    "a shape with a corner, sizes and a scale": Shape.model_json_schema(),
    "a dog": Dog.model_json_schema(),
    "whether ice floats": {"type": "boolean"},
    "a number from 1 to 6": {"type": "integer", "minimum": 0.5, "exclusiveMaximum": 7},
    "a probability": obj(probability={"type": "number", "minimum": 0, "maximum": 0.75}),
    "a mood": {"type": "string", "enum": ["glad", "sad", 3]},
    "a version": obj(version={"const": 2}, stable={"type": "boolean"}),
    "three fruits": {"type": "array", "items": STRING, "minItems": 3, "maxItems": 3},
    "a name and a year": {"type": "array", "prefixItems": [STRING, INTEGER], "items": False, "minItems": 2},
    "a phone number": obj(phone={"type": "string", "pattern": r"^\d{3}-\d{4}$"}),
    "a short title": obj(title={"type": "string", "minLength": 3, "maxLength": 12}),
    "a middle name, if any": obj(middle_name={"type": ["string", "null"]}),
    "an id": obj(id={"anyOf": [INTEGER, STRING]}),
    "a size": obj(size={"oneOf": [INTEGER, {"type": "string", "maxLength": 6}]}),
    "an even number": obj(even={"type": "integer", "multipleOf": 2}),
    "a price in steps of five": obj(price={"type": "integer", "multipleOf": 5, "minimum": 1, "maximum": 99}),
    "two scores by name": {"type": "object", "additionalProperties": INTEGER, "maxProperties": 2},
    "a small grid": {"type": "array", "maxItems": 2, "items": {"type": "array", "items": INTEGER, "maxItems": 2}},
    "a user's email": {"$schema": "http://json-schema.org/draft-07/schema#"}
    | obj(email={"type": "string", "format": "email", "pattern": ZOD_EMAIL}),
    "a count": obj(count={"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}),
    "a route from and to": {"definitions": {"place": STRING}}
    | obj(**{"from": {"$ref": "#/definitions/place"}, "to": {"$ref": "#/definitions/place", "maxLength": 9}}),
    "a rating": obj(rating={"allOf": [INTEGER, {"minimum": 1}, {"maximum": 5}]}),
    "a time": obj(at={"type": "string", "format": "date-time"}),
    "a greeting in French": obj(**{'salut "é"': STRING}),
    "a book's title and year": {"properties": {"title": STRING}, "required": ["title", "year"]},
}
