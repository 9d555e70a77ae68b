"""GPUs, ports, leases, process trees, containers and other nodes."""
