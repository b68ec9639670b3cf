"""csrc/module.c. A tensor is passed as its address, or as 0 if it is absent."""

def instruction_sets() -> tuple[str, ...]: ...
def grow_pool(threads: int, /) -> int: ...
def describe(kind: str, /, **fields: float | tuple[float, ...]) -> bytes: ...
def pack(
    instruction_set: int,
    source: int,
    packed: int,
    source_format: int,
    format: int,
    panels: int,
    groups: int,
    gated: bool,
    direction: int,
    correction: int,
    /,
) -> None: ...
def run_operation(
    instruction_set: int,
    description: bytes,
    rows: int,
    x: int,
    second: int,
    residual: int,
    layout: tuple[int, ...] | None,
    out: int,
    /,
) -> None: ...
def run_program(
    instruction_set: int,
    count: int,
    operations: int,
    instructions: int,
    rows: int,
    layouts: list[tuple[int, ...]],
    buffers: int,
    buffer_floats: int,
    /,
) -> None: ...
def draw(
    instruction_set: int,
    logits: int,
    rows: int,
    vocab: int,
    stride: int,
    count: int,
    rules: int,
    tokens: int,
    confidences: int,
    /,
) -> None: ...
def move(operations: int, count: int, sources: int, destinations: int, slots: int, /) -> None: ...
