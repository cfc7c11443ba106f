"""Detection of premature stops and of tool calls written as text."""
