"""The table of page layouts, against the Triton kernels that write those pages on a GPU."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.rig


def test_each_token_lies_where_the_table_says_and_in_no_other_order():
    from tests.support.rig.families import is_available

    command = sys.executable, "-m", "tests.support.triton_writers"
    env = os.environ | {"TRITON_INTERPRET": "1"}
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    cases = json.loads(output.splitlines()[-1])
    assert len(cases) == (15 if is_available("kimi-k3.1") else 13)
    assert {name: case for name, case in cases.items() if case["found"] != [case["listed"]]} == {}
