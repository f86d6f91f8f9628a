"""What users touch: HTTP, the command line and `LLM`."""
