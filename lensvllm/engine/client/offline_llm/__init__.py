"""The client for ``vllm.LLM``, and the ways in which jobs run prompts on it."""
