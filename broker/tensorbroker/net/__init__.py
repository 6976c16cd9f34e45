"""What both ends need of the network: addresses, keys, ZeroMQ sockets, and waking a thread that polls them."""
