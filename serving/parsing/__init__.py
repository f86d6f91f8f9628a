"""Splits a reply, as it arrives, into reasoning, text and tool calls. No result depends on how the text was cut."""
