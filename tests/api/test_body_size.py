import json
import random

import pytest

from outrider.api.body_size import MAX_ITEMS, BodySize, JsonMeter, measure_message
from outrider.api.http.json_writer import Encoded, LazyList, json_pieces
from outrider.client import build_request
from outrider.errors import InvalidRequestError
from outrider.wire.inference_pb2 import GenerateRequest


def random_value(rng, depth=4):
    def text():
        return "".join(rng.choices('\\"[{,:a\né', k=rng.randrange(9)))

    count, kind = rng.randint(1, 4), rng.randrange(4 if depth else 2)
    if kind == 2:
        return [random_value(rng, depth - 1) for _ in range(count)]
    if kind == 3:
        return {text(): random_value(rng, depth - 1) for _ in range(count)}
    return text() if kind else rng.random()


def parts_of(value):
    yield value
    if isinstance(value, dict | list):
        for child in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from parts_of(child)


def test_json_is_measured_alike_however_it_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        value = random_value(rng)
        raw, meter = json.dumps(value).encode(), JsonMeter(size := BodySize(1))
        while raw:
            meter.add(raw[: (cut := rng.randint(1, 12))])
            raw = raw[cut:]
        parts = list(parts_of(value))
        containers = sum(isinstance(part, dict | list) for part in parts)
        texts = [len(json.dumps(part)) - 2 for part in parts if isinstance(part, str)]
        assert size == BodySize(1, sum(texts), len(parts) - containers - 1, containers + len(texts))


def test_json_in_pieces_is_the_same_json():
    rng = random.Random(0)

    def lazy(value):
        if rng.random() < 0.1:
            return Encoded(value)
        if isinstance(value, dict):
            return {key: lazy(child) for key, child in value.items()}
        return LazyList(map(lazy, value), rng.randint(1, 3)) if isinstance(value, list) else value

    for value in [[], [[]], *(random_value(rng) for _ in range(300))]:
        assert "".join(json_pieces(lazy(value))) == json.dumps(value)


def measured(data):
    measure_message(memoryview(data), GenerateRequest.DESCRIPTOR, size := BodySize(1))
    return size


def test_a_message_is_measured_through_its_nested_and_packed_fields():
    draft = {"token_ids": [1, 300, 70000], "distributions": [{"probabilities": [0.5, 0.5]}]}
    fields = {"messages": [{"role": "user", "content": "é" * 200}], "external_draft": draft, "top_p": 0.5, "seed": -1}
    assert measured(build_request(None, fields).SerializeToString()) == BodySize(1, 404, 5, 9)


def test_measuring_a_message_stops_at_the_limit():
    size = measured(b"\x12\x00" * (2 * MAX_ITEMS))
    assert size.items == MAX_ITEMS + 1
    with pytest.raises(InvalidRequestError, match="objects and arrays"):
        size.check()
