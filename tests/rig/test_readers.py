"""The order of a state's axes and of an MLA row's parts, against the kernels of a GPU."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.rig


def test_the_decode_kernels_read_states_and_latent_rows_in_the_order_that_conversions_assume():
    command = sys.executable, "-m", "tests.support.triton_readers"
    env = os.environ | {"TRITON_INTERPRET": "1"}
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    orders = json.loads(output.splitlines()[-1])
    assert orders == {"gdn": ["v, k"], "kda": ["v, k"], "mla": ["latent, rope"]}
