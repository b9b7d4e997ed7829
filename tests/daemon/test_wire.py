"""The next release must serve this one's engines, and take over from its pools.

To release, renew the pinned form: `python -m tests.daemon.test_wire`.
"""

import copy
import json
import socket
import struct
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from vllm_kvplug.daemon.restart import link, messages
from vllm_kvplug.rpc import protocol

RELEASED = Path(__file__).with_name("released_wire.json")
UPPER_LIMITS, LOWER_LIMITS = ("le", "max_length"), ("ge", "gt", "min_length")


def wire():
    """Every message's form. A struct is described once, by its name."""
    structs = {}

    def form(info):
        match info:
            case inspect.StructType():
                name = info.tag or info.cls.__name__
                fields = [[f.encode_name, f.required, form(f.type)] for f in info.fields]
                structs[name] = {"as_array": info.array_like, "fields": fields}
                return {"struct": name}
            case inspect.UnionType():
                return {"any_of": [form(each) for each in info.types]}
            case inspect.EnumType():
                return {"any_of": [{"value": member.value} for member in info.cls]}
            case inspect.TupleType():
                return {"type": "tuple", "of": list(map(form, info.item_types))}
        inner = [getattr(info, f"{n}_type", None) for n in ("item", "key", "value")]
        limits = {name: getattr(info, name, None) for name in UPPER_LIMITS + LOWER_LIMITS}
        name = type(info).__name__.removesuffix("Type").replace("VarTuple", "List").lower()
        found = {"type": name, "of": [form(each) for each in inner if each] or None} | limits
        return {key: value for key, value in found.items() if value is not None}

    unions = protocol.Request, protocol.Reply, messages.ToSuccessor, messages.ToPredecessor
    roots = [form(inspect.type_info(union)) for union in unions]
    return {"versions": [protocol.PROTOCOL_VERSION, link.VERSION], "roots": roots} | structs


def fits(old, new):
    """Whether every value of the old form is one of the new. Structs are compared elsewhere."""
    if "any_of" in old:
        return all(fits(each, new) for each in old["any_of"])
    if "any_of" in new:
        return any(fits(old, each) for each in new["any_of"])
    inner = old.get("of", []), new.get("of", [])
    return (
        all(old.get(key) == new.get(key) for key in ("type", "struct", "value"))
        and len(inner[0]) == len(inner[1])
        and all(map(fits, *inner))
        and all(new[n] >= old.get(n, 1 << 99) for n in UPPER_LIMITS if n in new)
        and all(new[n] <= old.get(n, -1 << 99) for n in LOWER_LIMITS if n in new)
    )


def breaks(old, new):
    old, new = dict(old), dict(new)
    if old.pop("versions") != new["versions"]:
        yield "a version changed"
    if not all(map(fits, old.pop("roots"), new["roots"])):
        yield "a message is gone"
    for name, was in old.items():
        if (now := new.get(name)) is None or now["as_array"] != was["as_array"]:
            yield f"{name} is gone"
            continue
        fields = {field[0]: (place, *field[1:]) for place, field in enumerate(now["fields"])}
        for place, (field, was_required, was_form) in enumerate(was["fields"]):
            new_place, is_required, form = fields.pop(field, (None, True, {}))
            has_moved = was["as_array"] and new_place != place
            if has_moved or is_required > was_required or not fits(was_form, form):
                yield f"{name}.{field} changed"
        yield from (f"{name}.{field} has no default" for field, f in fields.items() if f[1])


def test_messages_keep_their_released_form():
    assert list(breaks(json.loads(RELEASED.read_text()), wire())) == []


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda fields: fields.append(["new", False, {"type": "int"}]), []),
        (lambda fields: fields.append(["new", True, {"type": "int"}]), ["new has no default"]),
        (lambda fields: fields.insert(0, ["new", False, {"type": "int"}]), ["lease changed"]),
        (lambda fields: fields[0][2].update(le=9), ["lease changed"]),
        (lambda fields: fields[0][2].update(type="str"), ["lease changed"]),
        (lambda fields: fields.pop(0), ["lease changed"]),
    ],
)
def test_the_check_allows_only_a_field_at_the_end_with_a_default(change, found):
    changed = copy.deepcopy(old := wire())
    change(changed["Commit"]["fields"])
    assert list(breaks(old, changed)) == [f"Commit.{each}" for each in found]


@pytest.mark.slow
def test_a_pool_serves_a_client_that_shares_no_code_with_it(pool):
    """Its requests are the shortest that this release accepts, or have a field from the next."""

    def call(*message):
        body = msgspec.msgpack.encode(message)
        engine.sendall(struct.pack("<IIQ", 2, len(body), 7) + body)
        version, size_bytes, request_id = struct.unpack("<IIQ", engine.recv(16, socket.MSG_WAITALL))
        assert (version, request_id) == (2, 7)
        return msgspec.msgpack.decode(engine.recv(size_bytes, socket.MSG_WAITALL))

    parts, chain = [{"label": "kv", "chunk_bytes": 100}], [bytes(32), bytes([1] * 32)]
    scope = {"model": "m", "chunk_tokens": 16, "parts": parts, "needs_point": False}
    with socket.socket(socket.AF_UNIX) as engine:
        engine.connect(str(pool.socket))
        assert call("Hello", scope)[:2] == ["Welcome", 64 << 20]
        kind, lease, slots, *_ = call("Reserve", chain, 0, [], [0])
        assert (kind, slots) == ("Granted", [[1, 0, [[512, 100]]]])
        assert call("Commit", lease, *["unknown"] * 9)[0] == "Done"
        assert call("Unknown")[0] == "Refused"
        assert call("Match", chain)[:3] == ["Matched", 1, []]
        assert call("Pin", chain, 0, None, [0])[2] == slots


if __name__ == "__main__":
    lines = (f"  {json.dumps(name)}: {json.dumps(form)}" for name, form in wire().items())
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
