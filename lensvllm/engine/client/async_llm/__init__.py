"""The client for vLLM's ``AsyncLLM``, whose blocks work in a thread beside the event loop."""
