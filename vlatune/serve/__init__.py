"""`vlatune serve`: run a policy at one setting, for clients on the network or for a local robot.

A request passes through these modules in order:

- `websocket` (openpi's protocol) or `zeromq` (GR00T's) receives and decodes it.
- `service` checks it against the served setting.
- `engine` batches it with other requests, and runs the policy.

`options` holds the command's options, and `deployment` loads the policy and checks its profile.
`server` starts and stops the network server, and `robot` drives a robot in its place. `metrics`
and `recorder` keep track of what was served.
"""
