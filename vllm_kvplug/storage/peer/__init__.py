"""One pool reading from another, over plain sockets or RDMA."""
