"""Process configuration for the hardware: device, threads, CPU affinity and memory."""
