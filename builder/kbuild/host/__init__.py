"""What this machine has: GPUs, interpreters, cores and memory."""
