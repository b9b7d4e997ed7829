"""`kvplug restart`: a running pool (the predecessor) hands itself to a new process (the successor).

1. The successor starts, maps the same memory, and opens its tiers. It writes nothing yet.
2. The predecessor moves entries out of the memory that the successor will not use: `shrink`.
3. It sends its index in rounds, each with what changed during the last: `export` and `adopt`.
   All this time it serves engines.
4. The pause: it stops its event loop, and sends the last changes and its clients' sockets and
   leases. An engine that is copying goes on, and the successor answers its `Commit` or `Release`.
5. Once the successor has taken all that in, the predecessor says `Go`, and never runs its loop
   again. Before `Go` the successor has touched no slot and no client, so it can simply be killed.
"""
