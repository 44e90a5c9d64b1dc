"""The network protocols that carry observations and actions between a robot and a policy server.

vlatune speaks openpi's protocol over a websocket and GR00T's over ZeroMQ, both as a server and as
a client. A "stock" client or server is openpi's or GR00T's own, with no vlatune extension.

- `codecs`: converts messages that hold NumPy arrays to and from bytes.
- `openpi`, `groot`: the layout of each protocol's messages.
- `fields`: validates the values in a request, whichever protocol it came by.
- `connections`: a client's sockets. The server's are in `vlatune.serve`.
"""
