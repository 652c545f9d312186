"""From the device to the host to a spool on disk. It knows torch, but not vLLM."""
