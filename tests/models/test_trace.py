"""Traces as people save them, and as they break them."""

import codecs
import gzip
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models import trace
from vllm_kvplug.models.trace import Request, read_trace

TEXT = (
    '{"timestamp": 0, "input_length": 1100, "output_length": 7, "hash_ids": [5, 9, 2]}\n'
    '{"timestamp": 3, "input_length": 1024, "output_length": 0, "hash_ids": [5, 8]}\n'
)
REQUESTS = [
    Request([(0, 512), (1, 512), (2, 76)], [], blurred_tokens=76),
    Request([(0, 512), (3, 512)], []),
]
FIRST, SECOND = TEXT.splitlines()


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.rstrip(),
        TEXT.replace(": 3,", ": NaN,"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", " \r\n\r\n"),
        codecs.BOM_UTF8 + TEXT.encode(),
        f"\ufeff{FIRST}\n\ufeff{SECOND}",
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode(), mtime=0),
        TEXT.replace("1100", '"1100"').replace("1024", "1024.0").replace("[5, 8", '["5", 8.0'),
        TEXT.replace("[5", f"[{1 << 70}").replace(" 9,", ' "9f3a",'),
        TEXT.replace('"output_length": 0', '"note": "caf\xe9"').encode("cp1252"),
        TEXT.replace("[5, 9, 2]", "[5, 9]"),
    ],
    ids=lambda content: str(len(content)),
)
def test_a_trace_is_read_however_it_was_saved(save, content):
    assert read_trace(save("trace.jsonl", content)) == REQUESTS


def test_replies_are_text_that_no_prompt_has(save):
    first, second = read_trace(save("trace.jsonl", TEXT), replies=True)
    ((token, length),) = first.reply
    assert length == 7
    assert token not in dict([*first.prompt, *second.prompt])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (SECOND[:-9], "not valid JSON at column"),
        ("timestamp,input_length", "one JSON object a line"),
        (f"[{SECOND}]", "one JSON object a line"),
        (SECOND.replace("hash_ids", "ids"), "missing required field `hash_ids`"),
        (SECOND.replace("1024", "-1"), "input_length"),
        (SECOND.replace("1024", "16777217"), "16777216"),
        (SECOND.replace("8]", "null]"), r"hash_ids\[1\]"),
        (SECOND.replace("1024", "32"), "--trace-block-tokens"),
        (SECOND.replace("1024", "4096"), "8 blocks of 512, but hash_ids has 2"),
        pytest.param('{"note": ' + "[" * 100_000, "recursion", id="deep"),
    ],
)
def test_a_bad_line_is_named_by_its_number(save, line, cause):
    with pytest.raises(ConfigError, match=f"line 3: .*{cause}"):
        read_trace(save("trace.jsonl", f"{FIRST}\n\n{line}\n{FIRST}\n"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no request"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-20], "cannot read"),
        (TEXT.encode("utf-16")[:-3], "line 2"),
        (b" " * trace.MAX_LINE_CHARACTERS, "line 1: the limit"),
    ],
    ids=["empty", "cut gzip", "cut UTF-16", "endless line"],
)
def test_a_file_that_is_no_trace_is_refused(save, content, cause):
    with pytest.raises(ConfigError, match=cause):
        read_trace(save("trace.jsonl", content))


def test_a_trace_past_the_limit_is_refused_at_the_line_that_crosses_it(save, monkeypatch):
    monkeypatch.setattr(trace, "MAX_BLOCKS", 9)
    with pytest.raises(ConfigError, match=r"line 3: .* 9 "):
        read_trace(save("trace.jsonl", TEXT * 5))


STARTS = [TEXT.encode(), TEXT.encode("utf-16"), gzip.compress(TEXT.encode(), mtime=0)]
PIECES = st.binary(max_size=3) | st.sampled_from([b"1e999", b"-", b'"', b"[", b"\n", b"9" * 5000])


@pytest.mark.slow
@settings(
    max_examples=400,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.sampled_from(STARTS),
    st.lists(st.tuples(st.integers(0, 170), st.integers(0, 4), PIECES), max_size=3),
)
def test_a_damaged_trace_is_refused_or_read_as_json_reads_it(save, start, edits):
    content = bytearray(start)
    for at, length, piece in edits:
        content[at : at + length] = piece
    try:
        requests = read_trace(save("trace.jsonl", bytes(content)))
    except ConfigError:
        return
    if start is STARTS[0]:
        lines = filter(bytes.strip, bytes(content).splitlines())
        records = [
            json.loads(line.decode(errors="replace").strip(), parse_int=float) for line in lines
        ]
        lengths = [sum(length for _, length in request.prompt) for request in requests]
        assert lengths == [float(record["input_length"]) for record in records]
