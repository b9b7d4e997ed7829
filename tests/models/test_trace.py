"""Traces as people save them, and as they break them."""

import codecs
import gzip
import json
import re
import string
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vllm_kvplug.cli.main import main
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models import trace, trace_formats
from vllm_kvplug.models.trace import TraceRequest, Turns, read_trace

TEXT = (
    '{"timestamp": 0, "input_length": 1100, "output_length": 7, "hash_ids": [5, 9, 2]}\n'
    '{"timestamp": 3, "input_length": 1024, "output_length": 0, "hash_ids": [5, 8]}\n'
)
REQUESTS = [
    TraceRequest([(0, 512), (1, 512), (2, 76)], [], partial_block_tokens=76),
    TraceRequest([(0, 512), (3, 512)], []),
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
        ("timestamp,input_length", "one JSON object per line"),
        (f"[{SECOND}]", "one JSON object per line"),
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
        (b" " * trace_formats.MAX_LINE_CHARACTERS, "line 1: the limit"),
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


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def turn(session, hash_ids, input_length=None, output_length=5):
    lengths = {"input_length": input_length or 512 * len(hash_ids), "output_length": output_length}
    return {"session_id": session, "hash_ids": hash_ids, **lengths}


def spelled(requests):
    """Each prompt's runs, as a letter for the text and then its length."""
    letters = defaultdict(iter(string.ascii_lowercase).__next__)
    return [" ".join(f"{letters[token]}{n}" for token, n in each.prompt) for each in requests]


def test_a_turn_follows_its_sessions_earlier_turns_and_their_replies(save):
    records = (
        turn("x", [1, 2], 600),
        turn("y", [1], output_length=0),
        {"input_length": 512, "hash_ids": [1]},
        turn("x", [3]) | {"delay": 2000.0},
        {"session_id": "y", "input_length": 700},
        turn("x", [4], 30),
    )
    requests = read_trace(save("trace.jsonl", lines(*records)), warn=pytest.fail)
    assert spelled(requests) == [
        "a512 b88",
        "a512",
        "a512",
        "a512 b88 c5 d512",
        "a512 e700",
        "a512 b88 c5 d512 f5 g30",
    ]
    assert requests[0].partial_block_tokens == 0  # The next turn is known to share its last 88.


@pytest.mark.parametrize("session", [None, "", float("nan")])
def test_lines_with_an_empty_session_stand_alone(save, session):
    path = save("trace.jsonl", lines(turn(session, [1]), turn(session, [2])))
    assert spelled(read_trace(path)) == ["a512", "b512"]


def test_sessions_of_one_turn_change_nothing(save):
    records = [json.loads(line) | {"session_id": line} for line in (FIRST, SECOND)]
    assert read_trace(save("trace.jsonl", lines(*records))) == REQUESTS


def test_turns_that_repeat_their_history_are_whole_prompts_unless_the_user_says(save):
    prompts = [9], [1], [1, 2], [1, 2, 3]
    path, warnings = save("trace.jsonl", lines(*(turn(7, ids) for ids in prompts))), []
    whole = ["a512", "b512", "b512 c512", "b512 c512 d512"]
    assert spelled(read_trace(path, warn=warnings.append)) == whole
    (warning,) = warnings
    assert "--turns new-tokens" in warning
    assert spelled(read_trace(path, turns=Turns.WHOLE_PROMPTS, warn=pytest.fail)) == whole
    assert spelled(read_trace(path, turns=Turns.NEW_TOKENS, warn=pytest.fail))[1] == "a512 b5 c512"


def test_sessions_give_the_hit_rate_of_their_prompts_spelled_out(kvplug, save):
    sessions = [
        turn(s, [0, s] if n == 0 else [s + n], None, 512) for n in range(4) for s in (10, 20)
    ]
    prompts, history = [], defaultdict(list)
    for number, each in enumerate(sessions):
        ids = history[each["session_id"]] + each["hash_ids"]
        prompts.append({"input_length": 512 * len(ids), "hash_ids": ids})
        history[each["session_id"]] = [*ids, f"reply {number}"]

    def replay(records, flags=""):
        path = save("trace.jsonl", lines(*records))
        return kvplug.json("replay", path, "--model qwen3.5-27b --pool-size 64g", flags)

    assert replay(sessions) == replay(prompts)
    assert replay(sessions, "--replies")["hit_tokens"]["end"] > 0
    assert replay(sessions, "--turns whole-prompts")["input_tokens"] == 10 * 512


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (turn("x", [], 1, output_length=1), r"line 4,?09\d: the limit is 16,777,216 requests"),
        (turn("x", [], 1 << 16, output_length=0), "line 257: .* 16,777,216 tokens"),
        ({"requests": [{"in": 1 << 24}]}, "line 512.*: the limit is 16,777,216 requests"),
    ],
    ids=["many turns", "long history", "tokens with no ids"],
)
def test_a_small_file_that_stands_for_too_much_is_refused_before_the_rest_is_read(
    save, record, cause
):
    with pytest.raises(ConfigError, match=cause):
        read_trace(save("trace.jsonl", lines(record) * 5000 + "never read"))


CONVERSATION = {
    "id": "one",
    "block_size": 64,
    "tool_tokens": 20,
    "requests": [
        {"t": 0.0, "type": "s", "model": "m", "in": 130, "out": 9, "hash_ids": [1, 2]},
        {"type": "subagent", "agent_id": "a", "requests": [{"in": 64, "hash_ids": [1]}]},
        {"t": 9.0, "type": "n", "in": 400, "out": 9, "hash_ids": [1, 2, 3], "stop": "end_turn"},
        {"t": 9.5, "type": "n", "in": 70, "out": 9, "hash_ids": [1, 2, 3]},
    ],
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("scope", "subagent"),
    [({}, "d64"), ({"hash_id_scope": "local"}, "a64"), ({"hash_id_scope": "global"}, "a64")],
)
def test_a_conversation_of_kv_cache_tester_is_read(save, indent, scope, subagent):
    path = save("trace.json", json.dumps(CONVERSATION | scope, indent=indent))
    first, second, third, fourth = spelled(read_trace(path, warn=pytest.fail))
    assert (first, second, fourth) == ("a64 b64 c2", subagent, "a64 b6")
    assert re.fullmatch("a64 b64 [de]64 [ef]208", third)


def test_conversations_share_no_ids(save):
    conversation = {"block_size": 16, "requests": [{"in": 16, "hash_ids": [1]}]}
    assert spelled(read_trace(save("trace.jsonl", lines(conversation) * 2))) == ["a16", "b16"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"in": 400', '"in": -1', r"requests\[2\]: .*`in`"),
        ('"in": 64', '"tokens": 64', r"requests\[1\].requests\[0\]: .*`in`"),
        ('"block_size": 64', '"block_size": 0', "block_size"),
        ('"tool_tokens": 20', '"tool_tokens": ?', "line 5: not valid JSON at column 18"),
    ],
)
def test_a_bad_conversation_is_named_by_its_place(save, old, new, cause):
    text = "\n" + json.dumps(CONVERSATION, indent=2).replace(old, new)
    with pytest.raises(ConfigError, match=cause):
        read_trace(save("trace.json", text))


def test_unknown_fields_get_one_warning(save, monkeypatch, capsys):
    records = [json.loads(FIRST) | {"parent_chat_id": n, f"\x1b{n}": 0} for n in range(50)]
    path = save("trace.jsonl", lines(*records))
    monkeypatch.setattr(
        "sys.argv", f"kvplug replay {path} --model llama-3.1-8b --pool-size 1g --json".split()
    )
    with pytest.raises(SystemExit, match="0"):
        main()
    out, err = capsys.readouterr()
    assert json.loads(out)["requests"] == 50
    (warning,) = err.splitlines()
    assert warning.count("parent_chat_id") == 1
    assert warning.isprintable()
    assert "timestamp" not in warning
