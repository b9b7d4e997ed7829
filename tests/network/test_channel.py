"""A channel moves many buffers at once, however the kernel splits them."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from vllm_kvplug.rpc.blocking import Channel, deadline_in


class ShortCalls(socket.socket):
    """Moves only some of the first few buffers per call, as after a signal."""

    def sendmsg(self, buffers):
        return super().sendmsg([*buffers[:2], *(view[:7] for view in buffers[2:3])])

    def recvmsg_into(self, buffers, *_):
        return super().recvmsg_into(buffers)


def pieces(data, count, seed):
    cuts = sorted(random.Random(seed).choices(range(len(data)), k=count))
    return [memoryview(data)[start:stop] for start, stop in pairwise([0, *cuts, len(data)])]


def test_thousands_of_buffers_arrive_in_order():
    for kind in (socket.socket, ShortCalls):
        sent, received = random.Random(0).randbytes(1 << 20), bytearray(1 << 20)
        near, far = (Channel(kind(fileno=end.detach())) for end in socket.socketpair())
        with near, far, ThreadPoolExecutor(1) as thread:
            writing = thread.submit(near.write_from, pieces(sent, 3000, 1), deadline_in(30))
            far.read_into(pieces(received, 2000, 2), deadline_in(30))
            writing.result()
        assert received == sent
